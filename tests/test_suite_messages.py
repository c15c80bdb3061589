"""The `messages` command."""

import json
import re

from cli_helpers import capture_cli_error
from suite_helpers import FIXTURES, read_csv, read_metrics

from emnav_suite.__main__ import main


def test_navigation_messages_match_the_stored_dialog_and_trajectories(stored_r2r_run, tmp_path):
    assert main(["messages", stored_r2r_run, "--out", tmp_path / "messages.csv"]) == 0
    records = read_csv(tmp_path / "messages.csv")
    submission = json.loads((stored_r2r_run / "trajectories_val_unseen.json").read_text())[::3]
    viewpoints = [step[0] for entry in submission for step in entry["trajectory"][:-1]]
    assert [record["place"] for record in records[::2]] == viewpoints
    dialog = re.findall(r"\| ([a-z]{12}) ", read_metrics(stored_r2r_run)["example"])
    assert [record["message"] for record in records[:20]] == dialog
    assert records[0]["symbols"].split() == [str(ord(letter) - ord("a")) for letter in dialog[0]]
    assert records[1]["speaker"] == "guide"


def test_messages_never_overwrites_a_run_file(stored_r2r_run, capsys):
    assert ".csv" in capture_cli_error(
        capsys, main, "messages", stored_r2r_run, "--out", stored_r2r_run / "metrics.json"
    )


def test_gridworld_messages_of_an_earlier_release_begin_at_the_start_cell(tmp_path):
    [run] = FIXTURES.glob("results-0.2.0/gridworld/*")
    assert main(["messages", run, "--out", tmp_path / "messages.csv"]) == 0
    records = read_csv(tmp_path / "messages.csv")
    episodes = json.loads((run / "episodes.json").read_text())
    assert [int(record["message"]) for record in records] == [m for episode in episodes for m in episode["messages"]]
    assert {(record["place"], record["heading"]) for record in records if record["turn"] == "1"} == {("r6c3", "N")}
