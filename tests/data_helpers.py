"""An invented data directory, and calls of the `data` commands."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from cli_helpers import capture_cli_error
from scipy.spatial.transform import Rotation

import emnav
from emnav_suite.__main__ import main
from emnav_suite.data.layout import load_features
from emnav_suite.labels import get_features_name

SCANS = ("house1", "house2", "château 3")  # the last is unseen
VIEWPOINTS = "abcdef"  # a corridor
# Like Matterport's poses, with y down, but more tilted.
ROTATION = Rotation.from_euler("ZYX", [2.1, 0.1, -1.5]).as_matrix()


def generate_files(scans=SCANS):
    """Return the bytes of each graph, caption file and episode file, by relative path."""
    rng = np.random.default_rng(0)

    def generate_caption():
        return " ".join(f"word{number}" for number in rng.integers(90, size=3))

    def generate_view():
        return {"global_cap": generate_caption(), "dense_cap": [{"obj_class": "bed", "caption": generate_caption()}]}

    files = {}
    for scan in scans:
        files[f"captions/{scan}.json"] = {name: {str(i): generate_view() for i in range(36)} for name in VIEWPOINTS}
        files[f"connectivity/{scan}_connectivity.json"] = [
            {
                "image_id": name,
                "pose": [*np.c_[ROTATION, [2 * i, 0, 1.5]].flat, 0, 0, 0, 1],
                "included": True,
                "unobstructed": [abs(i - j) == 1 for j in range(len(VIEWPOINTS))],
            }
            for i, name in enumerate(VIEWPOINTS)
        ]
    path = list(VIEWPOINTS)
    r2r = {"path": path, "heading": 0, "instructions": ["go"] * 3}
    cvdn = {"start_pano": {"pano": "a", "heading": 0}, "planner_path": path, "player_path": path, "end_panos": ["f"]}
    for split, split_scans in {"train": scans[:2], "val_seen": scans[:1], "val_unseen": scans[2:]}.items():
        files[f"r2r/R2R_{split}.json"] = [r2r | {"scan": scan, "path_id": i} for i, scan in enumerate(split_scans)]
        files[f"cvdn/{split}.json"] = [
            cvdn | {"scan": scan, "inst_idx": i, "game_idx": i, "nav_history": []} for i, scan in enumerate(split_scans)
        ]
    return {name: json.dumps(content).encode() for name, content in files.items()}


FILES = generate_files()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".lock")]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_views(directory, file_name="features.tsv"):
    return {(scan, viewpoint): views for scan, viewpoint, views in emnav.read_panoramas(directory / file_name)}


def read_label(directory, file_name="features.tsv"):
    return get_features_name(load_features(directory / file_name))


def run_data(*argv, status=0):
    assert main(["data", *argv]) == status


def capture_data_error(capsys, *argv):
    return capture_cli_error(capsys, main, "data", *argv)


@contextmanager
def limit_file_size(byte_count):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
