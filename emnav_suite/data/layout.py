"""Read and write the files of a data directory."""

import base64
import json
import os
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

import numpy as np

import emnav
from emnav import Features, NavGraph, check_input, wrap_parse_errors
from emnav_suite.io import get_partial_path, open_atomically, read_json

GRAPH_SUFFIX = "_connectivity.json"
MAX_LISTED_NAMES = 90  # Matterport3D's house count


def get_split_path(directory: Path, dataset: str, split: str) -> Path:
    return directory / emnav.SPLIT_FILES[dataset].format(split)


def get_split_paths(directory: Path, dataset: str) -> list[Path]:
    return [get_split_path(directory, dataset, split) for split in ("train", *emnav.VALIDATION)]


def get_graph_path(directory: Path, scan: str) -> Path:
    return directory / emnav.GRAPH_FILE.format(scan)


def find_scan_files(directory: Path, suffix: str) -> dict[str, Path]:
    """Hidden files are skipped, since macOS leaves a `._name` beside each file that it copies."""
    return {path.name.removesuffix(suffix): path for path in sorted(directory.glob("[!.]*" + suffix))}


def load_scans(path: Path) -> set[str]:
    """Return the houses that an episode file names. Its directory is named after its dataset."""
    scans = {str(episode.scan) for episode in emnav.load_episodes(path, path.parent.name)}
    for scan in scans:
        check_input(Path(scan).name == scan, "%s: scan %r cannot be part of a file name", path, scan)
    return scans


def load_graph(path: Path) -> NavGraph:
    check_input(read_json(path), "%s: no viewpoints", path)
    return emnav.load_nav_graph(path)


def load_rotations(path: Path) -> dict[str, np.ndarray]:
    """Return each included viewpoint's (3, 3) rotation from camera axes to house axes."""
    load_graph(path)  # validates all but the rotations
    with wrap_parse_errors(path, "a pose is not a finite 4x4 matrix"):
        return {
            record["image_id"]: np.asarray_chkfinite(record["pose"], "f4").reshape(4, 4)[:3, :3]
            for record in read_json(path)
            if record["included"]
        }


def report_skipped(description: str, names: Collection[str]) -> None:
    if names:
        emnav.log_status(f"Skipped {description} ({len(names)}):", ", ".join(sorted(names)[:MAX_LISTED_NAMES]))


def check_absent(path: Path) -> None:
    check_input(not os.path.lexists(path), "%s: already exists; move it away to make other features", path)


def load_features(path: Path) -> Features:
    return Features(path, partial(emnav.read_panoramas, path))


def format_feature_row(scan: str, viewpoint: str, views: np.ndarray) -> bytes:
    """The constant columns are the standard file's image_w, image_h and vfov."""
    return f"{scan}\t{viewpoint}\t640\t480\t60\t".encode() + base64.b64encode(views.astype("<f4").tobytes()) + b"\n"


def write_metadata(feature_path: Path, name: str, features: Features) -> None:
    with open_atomically(feature_path.with_suffix(".json")) as file:
        file.write(json.dumps({"name": name, "digest": features.digest.hexdigest()}).encode())


def write_features(path: Path, name: str, rows: Iterable[bytes]) -> None:
    """Write a feature file and its metadata, unless a row is repeated or emnav.py's reader refuses it."""
    partial_path = get_partial_path(path)
    keys = set()
    with open_atomically(path) as file:
        for index, row in enumerate(rows):
            key = b" ".join(row.split(b"\t", 2)[:2]).decode(errors="replace")  # scan and viewpoint
            check_input(key not in keys or row.isspace(), "%s: not written, since its source has %s twice", path, key)
            keys.add(key)
            file.write(row)
            if index == 0:  # a width over the limit is refused before gigabytes are written
                file.flush()
                list(emnav.read_panoramas(partial_path))
        file.flush()
        features = load_features(partial_path)
        check_absent(path)  # it may have been created meanwhile
        write_metadata(path, name, features)
