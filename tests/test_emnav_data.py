"""emnav.py's data directories: what is read, how it is labelled, and what is rejected."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import (
    TINY,
    build_houses,
    edit_json,
    map_features,
    run_cli_json,
    write_dataset,
    write_features,
)

import emnav

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def directory(tmp_path):
    return write_dataset(tmp_path / "my données")


def load_data(directory, **overrides):
    return emnav.load_data(directory, emnav.configure(**overrides))


def test_cvdn_trains_on_its_official_split_but_never_in_an_unseen_house(directory):
    seen, unseen = (json.loads((directory / "cvdn" / f"{split}.json").read_text()) for split in emnav.VALIDATION)
    (directory / "cvdn" / "train.json").write_text(json.dumps(seen[:1] + unseen))
    data = load_data(directory, dataset="cvdn")
    stage = emnav.get_stages(emnav.configure(dataset="cvdn"))[-1]
    [(weights, *_)] = emnav.get_house_inputs(stage, data, build_houses(data))
    assert data.training_scans == ["north"] and "R2R" not in data.description
    assert weights.nonzero().tolist() == [[5, 0], [17, 0]]  # the planner's end and the goal region, from the start


def test_cvdn_run_without_its_training_split_is_labelled_so(directory, tmp_path, capsys):
    metrics = run_cli_json(capsys, *TINY, "--dataset", "cvdn", "--turns", 2, "--data", directory, "--out", tmp_path)
    assert metrics["data"].endswith("; trained on R2R's houses")
    assert run_cli_json(capsys, "eval", tmp_path)["run"].endswith("; trained on R2R's houses")
    assert "R2R" not in load_data(directory).description


def test_different_views_come_from_two_files_and_are_whitened_separately(directory, tmp_path, capsys):
    argv = [*TINY, "--views", "different", "--data", directory, "--out", tmp_path / "run"]
    assert "tourist.tsv" in capture_cli_error(capsys, emnav.main, *argv)
    rows = list(emnav.read_panoramas(directory / "features.tsv"))
    write_features(directory / "tourist.tsv", [(*key, 1000 * views[:, :9] + 5) for *key, views in rows])
    write_features(directory / "guide.tsv", [(*key, views[:, 9:21]) for *key, views in reversed(rows)])
    (directory / "features.tsv").unlink()
    emnav.main(argv)
    assert "features from tourist.tsv and features from guide.tsv" in capsys.readouterr().out
    views = emnav.open_run(tmp_path / "run").houses["north"].views
    for pooled, width in zip(3 * views.mean(2), (9, 12), strict=True):
        assert torch.allclose(pooled.T.cov(), torch.diag((torch.arange(64) < width).float()), atol=1e-3)


@pytest.mark.parametrize(("scan", "label"), [("myBuilding1", "your own"), ("17DRP5sb8fy", "Matterport3D")])
def test_load_data_labels_houses_as_matterports_only_by_their_ids(scan, label, tmp_path):
    write_dataset(tmp_path, train="QUCTc6BB5sX", val_seen="QUCTc6BB5sX", val_unseen=scan)
    assert load_data(tmp_path).description.startswith(label)


def test_train_names_the_houses_and_splits_that_it_excludes(directory, tmp_path, capsys):
    (directory / "connectivity" / "south_connectivity.json").unlink()
    emnav.main([*TINY, "--data", directory, "--out", tmp_path / "run"])
    stdout, stderr = capsys.readouterr()
    assert "your own houses (1 of 2)" in stdout and "val_seen" in stdout and "val_unseen" not in stdout
    assert "no graph" in stderr and "south" in stderr and "R2R_val_unseen.json" in stderr


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1001])


def drop_first_line(path):
    path.write_text(path.read_text().split("\n", 1)[1])


def disconnect_start(path):
    def remove_edge(viewpoints):
        viewpoints[1]["unobstructed"][2] = False
        viewpoints[2]["unobstructed"][1] = False

    edit_json(path.parent.parent / "connectivity" / "north_connectivity.json", remove_edge)


def write_graph(node_count, is_complete):
    def write(path):
        first = json.loads(path.read_text())[0] | {"unobstructed": [int(is_complete)] * node_count}
        path.write_text(json.dumps([first | {"image_id": f"n{index}"} for index in range(node_count)]))

    return write


def copy_case(name):
    return lambda path: shutil.copy(CASES / "graphs" / f"{name}.json", path)


def convert_features(dtype):
    return lambda path: write_features(path, list(emnav.read_panoramas(path)), dtype)


def transform_features(transform):
    return lambda path: map_features(path.parent, transform)


def append_row(value, width):
    return lambda path: write_features(path, [*emnav.read_panoramas(path), ("a", "b", np.full((36, width), value))])


def modify_json(modify):
    return lambda path: edit_json(path, modify)


def overwrite(content):
    return lambda path: path.write_bytes(content)


FEATURES = "features.tsv"
EPISODES = "r2r/R2R_val_seen.json"
GRAPH = "connectivity/north_connectivity.json"


@pytest.mark.parametrize(
    ("name", "corrupt_file", "cause"),
    [
        (FEATURES, Path.unlink, "No such file"),
        (FEATURES, truncate_file, "cut off"),
        (FEATURES, drop_first_line, "no features for a viewpoint of house north"),
        (FEATURES, append_row(math.nan, 24), "NaN"),
        (FEATURES, convert_features("<f8"), "float64"),
        (FEATURES, convert_features("<f2"), "float16"),
        (FEATURES, transform_features(lambda _, views: 0 * views), "zero or constant"),
        (FEATURES, transform_features(lambda _, views: 0 * views + 0.3), "zero or constant"),
        (FEATURES, transform_features(lambda scan, views: views * (scan == "north")), "constant features in south"),
        (FEATURES, lambda path: path.write_text(2 * path.read_text()), "has n0 twice"),
        (FEATURES, overwrite(b"\x89HDF\r\n\x1a\n\0\xff"), "HDF5"),
        (FEATURES, append_row(0, 5), "line 37: feature dimension is 5"),
        (FEATURES, lambda path: write_features(path, [("a", "b", np.ones((36, 20_480)))]), "at most 8192"),
        (FEATURES, overwrite(b""), "no features"),
        (FEATURES, overwrite(b"a,b,640,480,60,AAAA"), "6 tab-separated columns"),
        (EPISODES, disconnect_start, "not connected"),
        (EPISODES, overwrite(b'[{"scan": "nor'), "cut off"),
        (EPISODES, overwrite(b"[]"), "no episodes"),
        (EPISODES, overwrite(b'[{"inst_idx": 1}]'), "not a list of R2R episodes"),
        (EPISODES, modify_json(lambda records: records[0].update(heading=math.nan)), "NaN"),
        (EPISODES, modify_json(lambda records: records[0].update(path=["x"])), "not on its graph"),
        (EPISODES, modify_json(lambda records: records.append(records[0])), "twice"),
        (EPISODES, modify_json(lambda records: [each.update(path=["n0"]) for each in records]), "with a goal"),
        (GRAPH, truncate_file, "cut off"),
        (GRAPH, modify_json(lambda records: records[0].update(pose=[math.nan] * 16)), "NaN"),
        (GRAPH, write_graph(66, is_complete=True), "limit is 64 neighbours"),
        (GRAPH, write_graph(2001, is_complete=False), "2000 viewpoints"),
        (GRAPH, copy_case("column_major_poses"), "row-major"),
        (GRAPH, copy_case("flags_as_text"), "neither true nor false"),
        (GRAPH, copy_case("repeated_viewpoint"), "twice"),
        (GRAPH, overwrite(b"a,b"), "not a connectivity graph"),
    ],
)
def test_train_rejects_invalid_data_in_one_line(name, corrupt_file, cause, directory, tmp_path, capsys):
    corrupt_file(directory / name)
    line = capture_cli_error(capsys, emnav.main, "train", *TINY, "--data", directory, "--out", tmp_path / "run")
    assert cause in line and Path(name).name in line
    assert not (tmp_path / "run").exists()


FEATURE_DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "relu": lambda rng, shape: rng.normal(size=shape).clip(0),
    "unit length": lambda rng, shape: rng.normal(size=shape) / shape[1] ** 0.5,
    "binary": lambda rng, shape: rng.random(shape) < 0.1,
    "bytes": lambda rng, shape: rng.integers(256, size=shape) / 255,
    "softmax": lambda rng, shape: torch.tensor(rng.normal(0, 8, shape)).softmax(1).numpy(),
}


@pytest.mark.parametrize("width", [16, 512, 2048])
@pytest.mark.parametrize("distribution", FEATURE_DISTRIBUTIONS)
def test_read_panoramas_tells_float16_from_float32(distribution, width, tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "features.tsv"
    rows = [("house", str(index), FEATURE_DISTRIBUTIONS[distribution](rng, (36, width))) for index in range(3)]
    for precision in ("f4", "f2"):  # a half-precision model's output may be saved as float32
        write_features(path, [(*key, views.astype(precision)) for *key, views in rows])
        assert [views.shape for *_, views in emnav.read_panoramas(path)] == [(36, width)] * 3
    write_features(path, rows, "<f2")
    with pytest.raises(emnav.InputError, match="float16"):
        list(emnav.read_panoramas(path))


@pytest.mark.parametrize("seed", range(10))
def test_read_panoramas_returns_the_same_features_however_the_file_was_saved(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = tmp_path / "features.tsv"
    width = rng.integers(1, 300)
    rows = [
        (f"h{i % 2}", f"é{i}", rng.normal(0, 10.0 ** rng.integers(-9, 9), (36, width)).astype("f4")) for i in range(4)
    ]
    write_features(path, rows)
    lines = ["SCANID\tviewpointId"] * rng.integers(2) + path.read_text().splitlines()
    text = "".join(line + rng.choice(["", " ", "\t"]) + "\n" * rng.integers(1, 3) for line in lines)
    path.write_text(text, encoding=rng.choice(["utf-8", "utf-8-sig"]), newline=rng.choice(["\n", "\r\n", "\r"]))
    np.testing.assert_equal(list(emnav.read_panoramas(path)), rows)


def test_load_data_gives_files_saved_on_windows_the_same_digest(directory):
    expected = load_data(directory)
    panoramas = list(expected.features[0].read_panoramas())
    rows = [line.split("\t") for line in (directory / "features.tsv").read_text().splitlines()]
    (directory / "features.tsv").write_text("\n".join("\t".join(f'"{cell}"' for cell in row) for row in rows))
    for path in [directory / "features.tsv", *directory.glob("*/*.json")]:
        header = "scanId\tviewpointId\timage_w\timage_h\tvfov\tfeatures\n" if path.suffix == ".tsv" else ""
        path.write_text(header + path.read_text() + "\n \n", encoding="utf-8-sig", newline="\r\n")
    actual = load_data(directory)
    assert actual.episodes == expected.episodes and actual.digest == expected.digest
    np.testing.assert_equal(list(actual.features[0].read_panoramas()), panoramas)
