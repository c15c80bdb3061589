"""The `score` command. In the corridor, five viewpoints stand 4 m apart, and the goal is the fourth."""

import gzip
import itertools
import json
import os
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from cli_helpers import capture_cli_error

import emnav
from emnav_suite.__main__ import main
from emnav_suite.commands.score import score_submission
from emnav_suite.data.layout import format_feature_row, get_graph_path, get_split_path

CASES = Path(__file__).parent / "cases"
PLAIN = CASES / "submissions" / "plain.json"
FULL_MARKS = {"TL": 12, "NE": 0, "SR": 100, "oracle_SR": 100, "SPL": 100, "GP": 12}
CVDN_FULL_MARKS = FULL_MARKS | {"path_type": "trusted"}
ROUTE = ["room_a", "room_b", "room_c", "room_d"]
PATH = {"path_id": 1, "scan": "hall", "path": ROUTE, "heading": 0}


@pytest.fixture
def corridor(tmp_path):
    return shutil.copytree(CASES / "corridor", tmp_path / "corridor")


def build_argv(file, split="val_unseen", dataset="r2r", directory=CASES / "corridor"):
    return ["score", CASES / "submissions" / file, "--data", directory, "--dataset", dataset, "--split", split]


def run_json(capsys, *argv):
    capsys.readouterr()
    assert main([*argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def write_json(path, content):
    """Bytes are written as they are."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def build_entries(trajectory, count=3):
    return [{"instr_id": f"1_{number}", "trajectory": trajectory} for number in range(count)]


@pytest.mark.parametrize(
    "case",
    [
        ["plain.json"],
        ["nested_last.json"],
        ["nested_middle.json"],
        ["nested_empty.json"],
        ["one_instruction.json", "one"],
        ["plain.json", "per_instruction"],
        ["repeated_id.json"],
        ["cvdn_instr_id.json", "val_unseen", "cvdn"],
        ["bare_names.json"],
        ["lines.jsonl"],
    ],
    ids=" ".join,
)
def test_score_reads_other_agents_formats(capsys, case):
    assert run_json(capsys, *build_argv(*case)) == (CVDN_FULL_MARKS if "cvdn" in case else FULL_MARKS)


@pytest.mark.parametrize(
    "trajectory",
    [
        [ROUTE],
        [ROUTE[:1], ROUTE[1:]],  # three names are not a name with two angles
        [[name, "0.5", "-0.0"] for name in ROUTE],
        [[name, None, None] for name in ROUTE],
        [[name, 0.5] for name in ROUTE],
        [[[name, 0, 0] for name in part] for part in (ROUTE[:1], ROUTE[1:])],
        [name for name in ROUTE for _ in range(2)],
    ],
)
def test_score_reads_every_step_format(capsys, tmp_path, trajectory):
    assert (
        run_json(capsys, *build_argv(write_json(tmp_path / "submission.json", build_entries(trajectory)))) == FULL_MARKS
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["plain.json", "lines.jsonl"])
def test_score_ignores_encoding_and_line_endings(capsys, tmp_path, file, encoding):
    text = (CASES / "submissions" / file).read_text().replace("\n", "\r\n\r\n" if encoding == "utf-16" else "\r")
    assert run_json(capsys, *build_argv(write_json(tmp_path / file, text.encode(encoding)))) == FULL_MARKS


@pytest.mark.parametrize("episode_id", [7, "7", 7.0])
def test_score_reads_id_as_number_or_text(capsys, tmp_path, episode_id):
    file = write_json(tmp_path / "submission.json", [{"inst_idx": episode_id, "trajectory": ROUTE}])
    assert run_json(capsys, *build_argv(file, dataset="cvdn")) == CVDN_FULL_MARKS


def test_score_matches_hand_computed_overshoot(capsys, tmp_path):
    file = write_json(
        tmp_path / "submission.json",
        build_entries([*ROUTE, "room_e"], 1) + build_entries([*ROUTE, "room_e", "room_d"])[1:],
    )
    expected = {
        "TL": (16 + 40) / 3,
        "NE": 4 / 3,
        "SR": 200 / 3,
        "oracle_SR": 100,
        "SPL": 2 * 60 / 3,
        "GP": (8 + 24) / 3,
    }
    assert run_json(capsys, *build_argv(file)) == pytest.approx(expected)


def test_score_counts_nine_instructions_but_never_a_fourth(capsys, corridor, tmp_path):
    assert run_json(capsys, *build_argv("nine_instructions.json", "nine"))["SR"] == pytest.approx(100 / 3)
    by_path = [PATH | {"instructions": ["go"] * 4}]
    by_instruction = [PATH | {"instr_id": f"1_{n}"} for n in range(4)]
    for episodes, file in itertools.product(
        [by_path, by_instruction, [PATH]], ["plain.json", "nine_instructions.json"]
    ):
        write_json(corridor / "r2r" / "R2R_four.json", episodes)
        assert run_json(capsys, *build_argv(file, "four", directory=corridor)) == FULL_MARKS


def test_score_reports_skipped_trajectories(capsys):
    assert main(build_argv("repeated_id.json", "one")) == 0
    repeats, others = capsys.readouterr().err.splitlines()
    assert repeats.endswith("repeat an earlier id: 1") and others.endswith("no episode of the split: 2")


def test_score_rejects_split_without_goals(capsys, corridor):
    assert "no goal" in capture_cli_error(capsys, main, *build_argv("stands_still.json", "test"))
    write_json(corridor / "cvdn" / "test.json", [{"inst_idx": 7, "scan": "hall", "start_pano": {"pano": "room_a"}}])
    assert "no goal" in capture_cli_error(capsys, main, *build_argv("cvdn_instr_id.json", "test", "cvdn", corridor))


def test_score_requires_partial_flag_for_missing_episodes(capsys):
    line = capture_cli_error(capsys, main, *build_argv("plain.json", "two"))
    assert "2_0; 3 of the 6" in line and "--partial" in line
    partial = [*build_argv("plain.json", "two"), "--partial"]
    assert run_json(capsys, *partial) == FULL_MARKS | {"scored": 3, "episodes": 6}
    assert main(partial) == 0
    assert capsys.readouterr().out.startswith("PARTIAL: scored 3 of 6")
    assert "check --dataset" in capture_cli_error(capsys, main, *build_argv("cvdn_instr_id.json"), "--partial")


@pytest.mark.parametrize(
    "trajectory, expected_text",
    [
        ([["room_a", 0, 0], ["room_c", 0, 0]], "jumps from room_a to room_c"),
        ([["room_a"], ["room_b", "room_d"]], "jumps from room_b to room_d"),
        (ROUTE[1:], "does not begin at its start"),
        ([], "does not begin at its start"),
        ([["room_a"], ["room_b", "attic"]], "'attic', which is no viewpoint"),
        ([{"viewpoint": "room_a"}], "no viewpoint"),
        ([[0.0, 0.0, 1.5]], "no viewpoint"),
        (None, "no viewpoint"),
    ],
)
def test_score_rejects_invalid_trajectory(capsys, tmp_path, trajectory, expected_text):
    line = capture_cli_error(
        capsys, main, *build_argv(write_json(tmp_path / "submission.json", build_entries(trajectory)))
    )
    assert "submission.json: episode 1_0 " in line and expected_text in line


OTHER_KINDS = {
    "episodes": (CASES / "corridor" / "r2r" / "R2R_two.json").read_bytes(),
    "submission": PLAIN.read_bytes(),
    "graph": (CASES / "corridor" / "connectivity" / "hall_connectivity.json").read_bytes(),
    "CVDN": (CASES / "corridor" / "cvdn" / "val_unseen.json").read_bytes(),
    "by id": {"1_0": ROUTE},
    "names": ROUTE,
    "no entries": [],
    "CSV": b"instr_id,viewpoint\n1_0,room_a\n",
    "gzip": gzip.compress(PLAIN.read_bytes(), mtime=0),
    "empty": b"",
}


@pytest.mark.parametrize("role", ["submission", "episodes", "graph"])
def test_score_distinguishes_other_file_kind_from_truncation(capsys, corridor, role):
    file = shutil.copy(PLAIN, corridor / "submission.json")
    paths = {"episodes": get_split_path(corridor, "r2r", "val_unseen"), "graph": get_graph_path(corridor, "hall")}
    path = paths.get(role, file)
    for kind in sorted(OTHER_KINDS.keys() - {role}):
        write_json(path, OTHER_KINDS[kind])
        line = capture_cli_error(capsys, main, *build_argv(file, directory=corridor))
        assert path.name in line and "malformed" not in line and "cut off" not in line, kind
    write_json(path, OTHER_KINDS[role][:-9])
    assert f"{path.name}: cut off" in capture_cli_error(capsys, main, *build_argv(file, directory=corridor))


@pytest.mark.parametrize(
    "case, expected_text",
    [("column_major_poses", "row-major"), ("flags_as_text", "flag"), ("repeated_viewpoint", "twice")],
)
def test_score_rejects_invalid_graph(capsys, corridor, case, expected_text):
    shutil.copy(CASES / "graphs" / f"{case}.json", get_graph_path(corridor, "hall"))
    line = capture_cli_error(capsys, main, *build_argv("plain.json", directory=corridor))
    assert "hall_connectivity.json" in line and expected_text in line


def test_score_rejects_duplicate_episode(capsys, corridor):
    write_json(corridor / "r2r" / "R2R_twice.json", [PATH, PATH])
    assert "listed twice" in capture_cli_error(capsys, main, *build_argv("plain.json", "twice", directory=corridor))


@pytest.mark.parametrize(
    ("player_path", "path_type", "expected_error"),
    [
        ([*ROUTE, "room_e"], None, 4),  # the player is trusted, having passed the planner's end
        ([*ROUTE, "room_e"], "planner", 0),
        ([*ROUTE, "room_e"], "player", 4),
        (ROUTE[:2], None, 0),
        (ROUTE[:2], "trusted", 0),
        (ROUTE[:2], "player", 8),
    ],
)
def test_score_measures_cvdn_to_named_path_type(capsys, corridor, player_path, path_type, expected_error):
    [episode] = json.loads(OTHER_KINDS["CVDN"])
    write_json(corridor / "cvdn" / "own.json", [episode | {"player_path": player_path, "end_panos": ["room_c"]}])
    argv = build_argv("cvdn_instr_id.json", "own", "cvdn", corridor)
    if path_type:
        argv += ["--path-type", path_type]
    scores = run_json(capsys, *argv)
    assert scores["NE"] == expected_error
    assert scores["SR"] == (0 if expected_error else 100)
    assert scores["GP"] == 8 - 4  # toward the region, for every path type
    assert scores["path_type"] == (path_type or "trusted")
    assert main(argv) == 0
    assert f"against the {scores['path_type']} path" in capsys.readouterr().out


def test_score_rejects_path_type_on_r2r(capsys):
    assert "--dataset cvdn" in capture_cli_error(capsys, main, *build_argv("plain.json"), "--path-type", "player")


def test_score_reads_object_keyed_by_id(capsys, tmp_path):
    file = write_json(tmp_path / "keyed.json", {entry["instr_id"]: entry for entry in build_entries(ROUTE)})
    assert run_json(capsys, *build_argv(file)) == FULL_MARKS


@pytest.mark.parametrize(
    ("task", "records"),
    [
        ("R2R-Back", [PATH | {"path": ROUTE + ROUTE[-2::-1], "midstop": "room_d"}]),
        ("REVERIE", [PATH | {"id": f"1_{index}", "objId": index} for index in range(2)]),
        ("RxR", [PATH | {"instruction_id": index} for index in range(2)]),
        ("SOON", [{"path": [ROUTE], "bboxes": [{"scan": "hall"}]}]),
    ],
)
def test_score_rejects_related_task(capsys, corridor, task, records):
    write_json(corridor / "r2r" / "R2R_other.json", records)
    assert task in capture_cli_error(capsys, main, *build_argv("plain.json", "other", directory=corridor))


@pytest.mark.parametrize("path_id", [4332, 4332.0, "4332"])
@pytest.mark.parametrize("prefix", ["4332", "4332.0"])
def test_score_matches_float_path_id(capsys, corridor, path_id, prefix):
    write_json(corridor / "r2r" / "R2R_own.json", [PATH | {"path_id": path_id}])
    entries = [{"instr_id": f"{prefix}_{index}", "trajectory": ROUTE} for index in range(3)]
    file = write_json(corridor / "submission.json", entries)
    assert run_json(capsys, *build_argv(file, "own", directory=corridor)) == FULL_MARKS


def test_score_takes_first_three_of_nine_instructions_only_if_no_later_one_is_given(capsys, tmp_path):
    assert main([*build_argv("plain.json", "nine"), "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == FULL_MARKS
    assert output.err.endswith("as in R2R's evaluator: 6\n")
    file = write_json(tmp_path / "submission.json", build_entries(ROUTE, 5))
    assert "1_5; 4 of the 9 are missing" in capture_cli_error(capsys, main, *build_argv(file, "nine"))


@pytest.mark.parametrize("seed", range(3))
def test_score_matches_networkx_on_random_trajectories(tmp_path, seed):
    rng = np.random.default_rng(seed)
    graph = nx.relabel_nodes(nx.connected_watts_strogatz_graph(30, 4, 0.2, seed=seed), str)
    xyz = {name: rng.uniform(0, 4, 3) for name in graph}
    nx.set_edge_attributes(graph, {(a, b): np.linalg.norm(xyz[a] - xyz[b]) for a, b in graph.edges}, "weight")
    poses = {name: [*np.c_[np.eye(3), xyz[name]].flat, 0, 0, 0, 1] for name in graph}
    viewpoints = [
        {"image_id": a, "pose": poses[a], "included": True, "unobstructed": [b in graph[a] for b in graph]}
        for a in graph
    ]
    episodes = []
    entries = []
    expected = []
    for path_id in range(20):
        route = nx.dijkstra_path(graph, *map(str, rng.choice(30, 2, replace=False)))
        trajectory = route[: rng.integers(1, 8)]
        for _ in range(rng.integers(4)):
            trajectory.append(rng.choice([trajectory[-1], *graph[trajectory[-1]]]))
        episodes.append(PATH | {"path_id": path_id, "path": route, "instructions": ["go"]})
        entries.append({"instr_id": f"{path_id}_0", "trajectory": [[name, 0, 0] for name in trajectory]})
        distances = nx.single_source_dijkstra_path_length(graph, route[-1])
        length = nx.path_weight(graph, [name for name, _ in itertools.groupby(trajectory)], "weight")
        error = distances[trajectory[-1]]
        shortest = distances[trajectory[0]]
        success = 100 if error < 3 else 0
        oracle_success = 100 if min(map(distances.get, trajectory)) < 3 else 0
        spl = success * shortest / max(shortest, length)
        expected.append([length, error, success, oracle_success, spl, shortest - error])
    write_json(get_graph_path(tmp_path, "hall"), viewpoints)
    write_json(get_split_path(tmp_path, "r2r", "own"), episodes)
    scores = score_submission(write_json(tmp_path / "submission.json", entries), tmp_path, "r2r", "own").scores
    assert [scores[name] for name in FULL_MARKS] == pytest.approx(np.mean(expected, 0))


@pytest.mark.parametrize(
    ("dataset", "changes"),
    [("cvdn", {}), ("r2r", {}), ("r2r", {"path_id": 4332.0}), ("r2r", {"instructions": ["go"] * 9})],
)
def test_score_matches_metrics_of_own_run(capsys, corridor, tmp_path, dataset, changes):
    shutil.copy(get_graph_path(corridor, "hall"), get_graph_path(corridor, "annex"))
    write_json(get_split_path(corridor, "r2r", "train"), [PATH | {"scan": "annex"}])
    write_json(get_split_path(corridor, "r2r", "val_unseen"), [PATH | changes])
    rng = np.random.default_rng(0)
    keys = itertools.product(["hall", "annex"], [*ROUTE, "room_e"])
    rows = [format_feature_row(*key, rng.normal(size=(36, 4))) for key in keys]
    (corridor / "features.tsv").write_bytes(b"".join(rows))
    settings = emnav.configure(preset="smoke", dataset=dataset, dialog="never")
    metrics = emnav.train(settings, emnav.load_data(corridor, settings), tmp_path / "run")["val_unseen"]
    file = tmp_path / "run" / "trajectories_val_unseen.json"
    scores = run_json(capsys, *build_argv(file, "val_unseen", dataset, corridor))
    assert [scores[name] for name in FULL_MARKS] == pytest.approx([metrics[name] for name in FULL_MARKS])
    assert scores["TL"] > 0


@pytest.mark.skipif(
    "EMNAV_DATA" not in os.environ, reason="needs real data, with published trajectories in predictions/"
)
@pytest.mark.parametrize(
    ("dataset", "split", "expected"),
    [
        ("r2r", "val_seen", [11.034343, 6.086105, 38.1373, 51.2745, 33.1438]),
        ("r2r", "val_unseen", [8.230152, 7.997560, 21.0302, 28.2248, 18.2583]),
        ("cvdn", "val_seen", [8.949167, 10.459741, 15.9686, 31.6754, 14.4817, 0.663645]),
        ("cvdn", "val_unseen", [9.571991, 9.269382, 23.0430, 38.4785, 20.0066, 1.878040]),
    ],
)
def test_score_matches_official_evaluator_logs(dataset, split, expected):
    directory = Path(os.environ["EMNAV_DATA"])
    scores = score_submission(directory / "predictions" / f"{dataset}_{split}.json", directory, dataset, split).scores
    assert [scores[name] for name in FULL_MARKS][: len(expected)] == pytest.approx(expected, abs=1e-4)
