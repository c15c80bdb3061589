"""Features from the HDF5 files of HAMT and DUET (Chen et al. 2021, 2022): (36, width) under `<scan>_<viewpoint>`."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from tqdm import tqdm

from emnav import VIEW_COUNT, InputError, check_input, lock_directory
from emnav_suite.data import layout

# These files may have ImageNet's logits after each view's features, which their own readers drop.
LOGIT_COUNT = 1000
COMMON_WIDTHS = (512, 768, 1024, 2048)
MAX_MAGNITUDE = 1e15  # emnav.py's limit, checked here to name the key


def find_source(directory: Path) -> Path:
    paths = [path for path in directory.glob("[!.]*") if path.suffix.lower() in (".hdf5", ".h5")]
    check_input(len(paths) == 1, "%s: has %d .hdf5 or .h5 files; name one with --from", directory, len(paths))
    return paths[0]


def open_source(source: Path) -> h5py.File:
    check_input(source.exists(), "%s: no such file", source)
    try:
        return h5py.File(source, locking=False)  # a cluster's file system may have no locks
    except OSError as error:
        raise InputError(f"{source}: cut off, or not an HDF5 file ({error})") from error


def parse_keys(file: h5py.File, graph_keys: dict) -> dict:
    """Return each key's scan and viewpoint. If a name has an underscore, only the graphs say where its key splits."""
    keys = {key: graph_keys.get(key, key.split("_")) for key in file if key in graph_keys or key.count("_") == 1}
    has_match = keys.keys() & (graph_keys or keys)
    message = "%s: no key is the <scan>_<viewpoint> of a graph in connectivity/; the first is %r"
    check_input(has_match, message, file.filename, next(iter(file), None))
    return keys


def read_views(file: h5py.File, key: str) -> np.ndarray:
    location = f"{file.filename}, key {key}"
    try:
        views = np.asarray(file[key])
    except (OSError, KeyError) as error:
        raise InputError(f"{location}: cannot be read ({error})") from error
    check_input(views.dtype.kind in "fiu", "%s: not an array of numbers", location)
    is_panorama = views.ndim == 2 and len(views) == VIEW_COUNT and views.size
    check_input(is_panorama, "%s: shape is %s, expected (36, width)", location, views.shape)
    return views


def generate_rows(file: h5py.File, keys: dict, stored_width: int, width: int) -> Iterator[bytes]:
    for key, (scan, viewpoint) in tqdm(keys.items(), "converting", leave=False, disable=None):
        location = f"{file.filename}, key {key}"
        views = read_views(file, key)
        message = "%s: width is %d, expected %d as under the first key"
        check_input(views.shape[1] == stored_width, message, location, views.shape[1], stored_width)
        views = views[:, :width]
        check_input(float(abs(views).max()) < MAX_MAGNITUDE, "%s: a feature is NaN, or 1e15 or more", location)
        yield layout.format_feature_row(scan, viewpoint, views)


def convert_hdf5(directory: Path, source: Path | None, file_name: str, width: int | None) -> None:
    path = directory / file_name
    check_input(not h5py.is_hdf5(path), "%s: this is HDF5; rename it to %s.hdf5, and run this again", path, path.stem)
    layout.check_absent(path)
    source = source or find_source(directory)
    graph_paths = layout.find_scan_files(directory / "connectivity", layout.GRAPH_SUFFIX)
    graph_keys = {
        f"{scan}_{viewpoint}": (scan, viewpoint)
        for scan in graph_paths
        for viewpoint in layout.load_rotations(graph_paths[scan])
    }
    with open_source(source) as file, lock_directory(directory):
        keys = parse_keys(file, graph_keys)
        stored_width = read_views(file, next(iter(keys))).shape[1]
        if width is None:
            width = stored_width
            if stored_width - LOGIT_COUNT in COMMON_WIDTHS:
                width -= LOGIT_COUNT
                print(f"Dropping the last 1000 columns as ImageNet's logits; --width {stored_width} keeps them")
        check_input(1 <= width <= stored_width, "--width %d: the views of %s are %d wide", width, source, stored_width)
        name = "features from " + source.name
        if width < stored_width:
            name += f", the first {width} of {stored_width}"
        layout.write_features(path, name, generate_rows(file, keys, stored_width, width))
        layout.report_skipped("keys that name no viewpoint", set(file) - keys.keys())
    scans = {scan for scan, _ in keys.values()}
    layout.report_skipped("houses with a graph but no features", graph_paths.keys() - scans)
    print(f"{path}: {len(keys)} viewpoints in {len(scans)} houses, {width} wide")
