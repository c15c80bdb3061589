"""A user's edited script: its column in the tables, and the rule that no other code replays its runs."""

import re
import shutil

import pytest
import scipy.stats
from cli_helpers import capture_cli_error
from suite_helpers import (
    PAPER,
    ROOT,
    SMOKE,
    add_setting,
    capture_json,
    get_option_values,
    list_jobs,
    parse_table,
    read_csv,
    read_metrics,
    run_in_process,
    write_script,
)

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.report.results import Results
from emnav_suite.runs.papers import RELEASED_CODE_HASHES
from emnav_suite.runs.scripts import load_script

# A new setting and a new network, a shorter default message, and a visible change to the language.
NAVIGATION_EDITS = [
    add_setting("gate_width: int = 4"),
    ("    length: int = 12", "    length: int = 3"),
    (
        "        self.guide = Agent(settings)",
        "        self.guide = Agent(settings)\n        self.guide.gate = nn.Linear(settings.gate_width, 1)",
    ),
    ('chr(ord("a") + index)', 'chr(ord("A") + index)'),
]
# The listener turns the other way, so our environment would replay its episodes wrongly.
MIRRORED_TURNS = '"right": 1, "left": 3', '"right": 3, "left": 1'


@pytest.fixture(scope="module")
def edited_run(tmp_path_factory):
    """A run that an edited gridworld.py trained outside the suite, and that script."""
    directory = tmp_path_factory.mktemp("edited")
    script = write_script(directory / "mirror.py", "gridworld.py", MIRRORED_TURNS)
    module = load_script(script).module
    module.train(module.Settings(preset="smoke"), directory / "run")
    return directory / "run", script


def test_navigation_script_gets_a_column_with_intervals_latex_and_figures(tmp_path, capsys, skip_figure_files):
    script = write_script(tmp_path / "my_idea.py", "emnav.py", *NAVIGATION_EDITS)
    directory = tmp_path / "results"
    command = "--script", script, *PAPER, "--out", directory
    for job in list_jobs(capsys, *command, "--only", "table1", "--seeds", 2):
        assert main(job) == 0
    run_in_process(capsys, *command, "--only", "figures:r2r")
    script.unlink()  # `report` runs none of its code
    assert main(["report", "--out", directory]) == 0

    def get_lengths(source):
        return [read_metrics(run)["val_unseen"]["TL"] for run in sorted(directory.glob(f"emnav/r2r-{source}-*"))]

    yours = get_lengths("my_idea")
    baseline = get_lengths("paper")
    low, high = scipy.stats.ttest_ind(yours, baseline, equal_var=False).confidence_interval()
    text = (directory / "report.md").read_text(encoding="utf-8")
    cells = parse_table(text, "Table 1")
    assert cells["unseen TL", "my_idea"].startswith(f"{sum(yours) / 2:.2f} ± ")
    assert cells["unseen TL", "reproduced"].startswith(f"{sum(baseline) / 2:.2f} ± ")
    assert cells["unseen TL", "my_idea minus reproduced"].endswith(f" [{low:.2f}, {high:.2f}]")
    assert rf"{{[}}{low:.2f}, {high:.2f}]" in (directory / "latex/table1.tex").read_text(encoding="utf-8")
    assert "](figures-my_idea/navigation-figure-4.png)" in text

    # Its default length is 3, so its default run is Table 3's L=3, where ours is L=12.
    records = read_csv(directory / "results.csv")
    rows = {(record["row"], record["recipe"]) for record in records if record["table"] == "table3"}
    assert rows == {("L=3", "my_idea"), ("L=12", "paper")}
    assert any((record["table"], record["recipe"]) == ("language", "my_idea") for record in records)


def test_script_is_planned_in_every_table_that_trains_its_paper(tmp_path, capsys):
    navigation = write_script(tmp_path / "navigation_idea.py", "emnav.py", *NAVIGATION_EDITS)
    maze = write_script(tmp_path / "maze_idea.py", "gridworld.py", MIRRORED_TURNS)
    for name, experiment in EXPERIMENTS.items():
        script = maze if experiment.method == "gridworld" else navigation
        row = next(iter(experiment.rows))
        jobs = list_jobs(capsys, "--only", f"{name}:{row}", "--script", script, "--out", tmp_path)
        expected = [] if name == "hand-coded" else [str(script)]
        assert [path for job in jobs for path in get_option_values("--script", job)] == expected, name


def test_script_column_is_one_version_of_the_file(tmp_path, capsys, skip_figure_files):
    script = write_script(tmp_path / "idea.py", "gridworld.py", MIRRORED_TURNS)
    command = "--script", script, "--out", tmp_path / "results"

    def list_script_rows():
        scores = Results(tmp_path / "results").get_scores(EXPERIMENTS).all
        return {score.row for score in scores if score.recipe == "idea" and score.measure == "look-ahead"}

    text = run_in_process(capsys, *command, "--only", "active")
    assert re.fullmatch(r"\S+ \[\S+, \S+\]", parse_table(text, "Gridworld")["eps-greedy reward", "idea minus improved"])
    assert list_script_rows() == {"active"}
    script.write_bytes(b"\xef\xbb\xbf# A comment.\r\n" + script.read_bytes().replace(b"\n", b"\r\n"))
    assert list_jobs(capsys, *command, "--only", "active") == []
    write_script(script, "gridworld.py", add_setting("bonus: float = 0.0"))
    _, job = list_jobs(capsys, *command, "--only", "passive")
    assert main(job) == 0
    assert list_script_rows() == {"passive"}


def test_report_never_shows_an_edited_run_as_ours(edited_run, tmp_path, capsys, skip_figure_files):
    gridworld.train(gridworld.Settings(preset="smoke"), tmp_path / "ours")
    shutil.copytree(edited_run[0], tmp_path / "edited", copy_function=shutil.copy)  # the newer of the two
    records = capture_json(capsys, "report", "--out", tmp_path, "--json")["results"]
    assert {record["run"] for record in records} == {"./ours"}
    shutil.rmtree(tmp_path / "ours")
    assert "No report" in capture_cli_error(capsys, main, "report", "--out", tmp_path)


def test_messages_replays_an_edited_run_only_with_its_script(edited_run, tmp_path, capsys):
    run, script = edited_run
    command = "messages", run, "--out", tmp_path / "messages.csv"
    shutil.copy(script, run / "gridworld.py")  # never run, since the user did not name it
    assert "--script" in capture_cli_error(capsys, main, *command)
    for other in ROOT / "gridworld.py", ROOT / "emnav.py":
        assert read_metrics(run)["code"] in capture_cli_error(capsys, main, *command, "--script", other)
    assert main([*command, "--script", script]) == 0
    records = read_csv(tmp_path / "messages.csv")
    assert {record["action"] for record in records} >= {"left", "right"}
    for before, after in zip(records, records[1:], strict=False):
        if after["turn"] != "1" and after["place"] != before["place"]:
            quarter_turns = {"up": 0, "left": 1, "down": 2, "right": 3}[before["action"]]
            assert after["heading"] == "NESW"[("NESW".index(before["heading"]) + quarter_turns) % 4]


def test_messages_uses_the_networks_of_an_edited_navigation_script(tmp_path, capsys):
    script = write_script(tmp_path / "idea.py", "emnav.py", *NAVIGATION_EDITS)
    load_script(script).module.main(["train", *SMOKE, "--out", tmp_path / "run"])
    command = "messages", tmp_path / "run", "--out", tmp_path / "messages.csv"
    assert "--script" in capture_cli_error(capsys, main, *command)
    assert main([*command, "--script", script]) == 0
    dialog = re.findall(r"\| ([A-Z]{3}) ", read_metrics(tmp_path / "run")["example"])
    assert [record["message"] for record in read_csv(tmp_path / "messages.csv")[:20]] == dialog

    result = capture_json(capsys, "compare", tmp_path / "run", "--json")
    assert "(edited script)" in result["yours"]["run"]
    assert "movement SR" not in result["measures"]
    result = capture_json(capsys, "compare", tmp_path / "run", "--script", script, "--json")
    assert result["yours"]["run"].startswith("idea.py")
    assert "movement SR" in result["measures"]


def test_run_of_a_released_script_opens_without_it(edited_run, tmp_path, monkeypatch):
    run, _ = edited_run
    monkeypatch.setitem(RELEASED_CODE_HASHES, "0.5.0", (read_metrics(run)["code"],))
    assert main(["messages", run, "--out", tmp_path / "messages.csv"]) == 0


def test_released_code_hashes_cover_every_earlier_release():
    """A new release must list the hashes of the one before, or that release's runs would ask for --script."""
    releases = re.findall(r"^## ([\d.]+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    with_hashes = releases[: releases.index("0.5.0")]
    assert {release for release in RELEASED_CODE_HASHES if RELEASED_CODE_HASHES[release]} == set(with_hashes) - {
        emnav.VERSION
    }


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("idea.py", ("\nMAZES = {", "\n1 / 0\nMAZES = {"), r"idea\.py, line \d+: ZeroDivisionError"),
        ("idea.py", ("\nMAZES = {", "\nMAZES = {{"), r"SyntaxError.*idea\.py, line \d+"),
        ("idea.py", ("\nCODE_HASH =", "\nOTHER_NAME ="), "has no CODE_HASH"),
        ("paper.py", MIRRORED_TURNS, "already named paper"),
        ("=idea.py", MIRRORED_TURNS, "formula"),
    ],
)
def test_all_refuses_an_unusable_script(name, replacement, cause, tmp_path, capsys):
    script = write_script(tmp_path / name, "gridworld.py", replacement)
    line = capture_cli_error(capsys, main, "--script", script, "--only", "passive", "--out", tmp_path / "results")
    assert re.search(cause, line)


def test_all_refuses_scripts_that_would_get_no_column_of_their_own(tmp_path, capsys):
    first, second = (write_script(tmp_path / name / "idea.py", "gridworld.py") for name in "ab")
    assert "already named idea" in capture_cli_error(capsys, main, "--script", first, "--script", second)
    assert "no table of gridworld.py" in capture_cli_error(capsys, main, "--script", first, "--only", "table1")
