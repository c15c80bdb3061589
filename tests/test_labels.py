"""The label that emnav.py gives a data directory, and `data label`."""

import json
import os
import shutil

import pytest
from data_helpers import FILES, capture_data_error, generate_files, read_files, read_label, run_data, write_files

import emnav

MATTERPORT_SCANS = ("17Daaaaaaaa", "1LXaaaaaaaa", "2azaaaaaaaa")  # invented, with known prefixes
OFFICIAL_COUNTS = {
    "r2r/R2R_train.json": 4675,
    "r2r/R2R_val_seen.json": 340,
    "r2r/R2R_val_unseen.json": 783,
    "cvdn/train.json": 4742,
    "cvdn/val_seen.json": 382,
    "cvdn/val_unseen.json": 907,
}


@pytest.fixture
def directory(tmp_path):
    run_data("captions", write_files(tmp_path, FILES))
    return tmp_path


@pytest.fixture
def old_directory(directory):
    """Metadata of release 0.5 has a size, and the three files have the same one."""
    for path in directory.glob("*.json"):
        size = path.with_suffix(".tsv").stat().st_size
        path.write_text(json.dumps({"name": json.loads(path.read_text())["name"], "bytes": size}))
    return directory


def load_description(directory, **overrides):
    return emnav.load_data(directory, emnav.configure(**overrides)).description


def write_matterport_directory(directory, episode_counts):
    files = generate_files(MATTERPORT_SCANS)
    for name, count in episode_counts.items():
        records = json.loads(files[name])
        episodes = [records[i % len(records)] | {"path_id": i, "inst_idx": i} for i in range(count)]
        files[name] = json.dumps(episodes).encode()
    run_data("captions", write_files(directory, files))
    return directory


def test_label_follows_copied_features(directory):
    assert load_description(directory) == "your own houses, caption features"
    shutil.copy2(directory / "guide.tsv", directory / "features.tsv")
    assert load_description(directory) == "your own houses, scene features"


def test_label_is_dropped_after_edit_of_same_size(directory):
    path = directory / "features.tsv"
    rows = [line.rsplit(b"\t", 1) for line in path.read_bytes().splitlines(keepends=True)]
    rows[8][1] = rows[9][1]
    path.write_bytes(b"".join(map(b"\t".join, rows)))
    assert load_description(directory) == "your own houses, features from features.tsv"


def test_label_survives_bom_and_crlf(directory):
    path = directory / "features.tsv"
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert read_label(directory) == "caption features"


@pytest.mark.parametrize("content", [b"", b"[1, 2]", b'"text"', b"null", b'{"name": "mine"}', b"\xff{"])
def test_label_ignores_other_json(directory, content):
    write_files(directory, {"features.json": content})
    assert read_label(directory) == "features from features.tsv"


@pytest.mark.parametrize("command", ["captions", "download"])
@pytest.mark.parametrize(
    ("source", "expected"), [("features.tsv", "caption features"), ("guide.tsv", "scene features")]
)
def test_label_is_regained_by_content_from_size_metadata(old_directory, command, source, expected):
    content = (old_directory / source).read_bytes()
    write_files(old_directory, {"features.tsv": content})
    assert read_label(old_directory) == "features from features.tsv"
    run_data(command, old_directory)
    assert read_label(old_directory) == expected
    assert (old_directory / "features.tsv").read_bytes() == content


def test_label_command_names_current_content(old_directory, capsys):
    run_data("label", old_directory, "CLIP 特徴", "--file", "guide.tsv")
    assert read_label(old_directory, "guide.tsv") == "CLIP 特徴"
    files = read_files(old_directory)
    for name in " ", "two\nlines":
        assert "NAME" in capture_data_error(capsys, "label", old_directory, name)
    assert "features.tsv" in capture_data_error(capsys, "label", old_directory / "absent", "mine")
    assert read_files(old_directory) == files
    shutil.copy(old_directory / "tourist.tsv", old_directory / "guide.tsv")
    assert read_label(old_directory, "guide.tsv") == "features from guide.tsv"


@pytest.mark.parametrize("dataset", ["r2r", "cvdn"])
def test_label_of_official_counts_has_no_brackets(tmp_path, dataset):
    directory = write_matterport_directory(tmp_path, OFFICIAL_COUNTS)
    assert load_description(directory, dataset=dataset) == "Matterport3D houses, caption features"


@pytest.mark.parametrize("name", OFFICIAL_COUNTS)
def test_label_marks_subset_with_one_episode_missing(tmp_path, name):
    directory = write_matterport_directory(tmp_path, OFFICIAL_COUNTS | {name: OFFICIAL_COUNTS[name] - 1})
    dataset = name.split("/")[0]
    count = {"r2r": 5797, "cvdn": 6030}[dataset]
    expected = f"Matterport3D houses (a subset: {count} episodes in 3 houses), caption features"
    assert load_description(directory, dataset=dataset) == expected


def test_label_marks_subset_with_split_or_graph_missing(tmp_path):
    directory = write_matterport_directory(tmp_path, OFFICIAL_COUNTS)
    (directory / "r2r/R2R_val_seen.json").unlink()
    assert load_description(directory).startswith("Matterport3D houses (a subset: 5458 episodes in 3 houses),")
    (directory / f"connectivity/{MATTERPORT_SCANS[1]}_connectivity.json").unlink()
    assert load_description(directory).startswith("Matterport3D houses (2 of 3),")


@pytest.mark.skipif("EMNAV_DATA" not in os.environ, reason="needs real data")
@pytest.mark.parametrize("dataset", ["r2r", "cvdn"])
def test_label_of_real_data_has_no_brackets(dataset):
    assert load_description(os.environ["EMNAV_DATA"], dataset=dataset).startswith("Matterport3D houses,")
