"""`data convert`."""

import numpy as np
import pytest
from data_helpers import FILES, SCANS, VIEWPOINTS, capture_data_error, read_files, read_views, run_data, write_files

import emnav

h5py = pytest.importorskip("h5py")
VIEWS = np.random.default_rng(0).normal(size=(36, 8))


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "mes données", FILES)


def write_hdf5(path, arrays):
    """The layout is that of HAMT's precompute_img_features_vit.py."""
    with h5py.File(path, "w") as file:
        for key, views in arrays.items():
            file.create_dataset(key, data=views, compression="gzip")
    return path


def generate_arrays(width):
    rng = np.random.default_rng(0)
    return {f"{scan}_{viewpoint}": rng.normal(size=(36, width)) for scan in SCANS for viewpoint in VIEWPOINTS}


def test_convert_keeps_values_and_labels_them(directory, capsys):
    arrays = generate_arrays(48)
    write_hdf5(directory / "vit.hdf5", arrays)
    run_data("convert", directory)
    assert "18 viewpoints in 3 houses, 48 wide" in capsys.readouterr().out
    actual = {f"{scan}_{viewpoint}": views for (scan, viewpoint), views in read_views(directory).items()}
    np.testing.assert_equal(actual, {key: views.astype("f4") for key, views in arrays.items()})
    assert emnav.load_data(directory, emnav.configure()).description == "your own houses, features from vit.hdf5"


@pytest.mark.parametrize(
    ("stored_width", "options", "expected_width"),
    [(1768, [], 768), (1768, ["--width", 1768], 1768), (1024, [], 1024), (20, ["--width", 5], 5)],
)
def test_convert_drops_logits_unless_width_is_given(directory, tmp_path, capsys, stored_width, options, expected_width):
    views = np.random.default_rng(0).normal(size=(36, stored_width)).astype("f2")
    source = write_hdf5(tmp_path / "a.h5", {"house1_a": views})
    run_data("convert", directory, "--from", source, "--to", "guide.tsv", *options)
    assert np.array_equal(read_views(directory, "guide.tsv")["house1", "a"], views[:, :expected_width])
    output = capsys.readouterr()
    assert ("ImageNet" in output.out) == (expected_width == 768)
    assert "no features (2): château 3, house2" in output.err


def test_convert_splits_keys_with_underscores_by_graphs(tmp_path):
    graph = FILES["connectivity/house1_connectivity.json"].replace(b'"a"', b'"room_a"')
    write_files(tmp_path, {"connectivity/my_flat_connectivity.json": graph})
    write_hdf5(tmp_path / "features.h5", dict.fromkeys(["my_flat_room_a", "my_flat_b", "notes"], VIEWS))
    run_data("convert", tmp_path)
    assert read_views(tmp_path).keys() == {("my_flat", "room_a"), ("my_flat", "b")}


def test_convert_takes_no_lock_on_source(directory):
    """HDF5's lock fails alike if the file system has no locks, and if another descriptor holds one."""
    fcntl = pytest.importorskip("fcntl")
    source = write_hdf5(directory / "features.h5", {"house1_a": VIEWS})
    with source.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="lock"):
            h5py.File(source)
        run_data("convert", directory)
    assert np.array_equal(read_views(directory)["house1", "a"], VIEWS.astype("f4"))


@pytest.mark.parametrize(
    ("arrays", "expected_text"),
    [
        ({"house1_a": np.ones((5, 8))}, "shape is (5, 8)"),  # DUET's object features
        ({"house1_a": np.ones((36, 7, 7))}, "shape is (36, 7, 7)"),
        ({"house1_a/rgb": VIEWS}, "not an array"),
        ({"house1_a": VIEWS, "house1_b": np.ones((36, 9))}, "key house1_b: width is 9, expected 8"),
        ({"house1_a": VIEWS, "house1_b": np.full((36, 8), np.nan)}, "key house1_b: a feature is NaN"),
        ({"house1_a": np.full((36, 8), 1e300)}, "1e15"),
        ({"model_weights": VIEWS}, "no key is"),
        ({}, "no key is"),
    ],
)
def test_convert_rejects_other_layout(directory, capsys, arrays, expected_text):
    write_hdf5(directory / "other.hdf5", arrays)
    assert expected_text in capture_data_error(capsys, "convert", directory)
    assert not list(directory.glob("features.*"))


def test_convert_rejects_excess_width_at_first_row_unless_narrowed(directory, capsys):
    views = np.tile(VIEWS, 2560).astype("f2")
    write_hdf5(directory / "wide.h5", {"house1_a": views, "house1_b": np.full_like(views, np.nan)})
    line = capture_data_error(capsys, "convert", directory)
    assert "20480" in line
    assert "8192" in line
    assert not list(directory.glob("features.*"))
    write_hdf5(directory / "wide.h5", {"house1_a": views})
    run_data("convert", directory, "--width", 8192)
    assert np.array_equal(read_views(directory)["house1", "a"], views[:, :8192])


def test_convert_rejects_invalid_source(directory, capsys):
    def capture_error(*options):
        return capture_data_error(capsys, "convert", directory, *options)

    source = write_hdf5(directory / "features.tsv", generate_arrays(8))
    assert "rename it to features.hdf5" in capture_error()
    source = source.rename(directory / "stored")
    assert "has 0 .hdf5" in capture_error()
    assert "are 8 wide" in capture_error("--from", source, "--width", 9)
    assert "no such file" in capture_error("--from", directory / "absent.h5")
    assert "not an HDF5 file" in capture_error("--from", directory / "r2r/R2R_train.json")
    source.write_bytes(source.read_bytes()[:-100])
    assert "cut off" in capture_error("--from", source)


def test_convert_writes_nothing_over_features_or_under_lock(directory, capsys):
    write_hdf5(directory / "features.h5", {"house1_a": VIEWS})
    with emnav.lock_directory(directory):
        assert "another process" in capture_data_error(capsys, "convert", directory)
    assert not (directory / "features.tsv").exists()
    files = read_files(write_files(directory, {"features.tsv": b"the user's own"}))
    assert "features.tsv: already exists" in capture_data_error(capsys, "convert", directory)
    assert read_files(directory) == files
