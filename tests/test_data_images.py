"""`data images`, with a model whose output is known."""

import itertools
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data_helpers import FILES, ROTATION, capture_data_error, read_label, read_views, run_data, write_files
from scipy.spatial.transform import Rotation

import emnav
from emnav_suite.data.layout import get_graph_path

Image = pytest.importorskip("PIL.Image")
images = pytest.importorskip("emnav_suite.data.images")
SKYBOX_DIRECTORY = "images/house1/matterport_skybox_images"


class MeanColourModel(torch.nn.Module):
    pretrained_cfg = {"mean": (0.5, 0.4, 0.3), "std": (0.1, 0.2, 0.4)}
    batch_count = 0
    interrupted_batch = None

    def forward(self, views):
        assert not self.training
        self.batch_count += 1
        if self.batch_count == self.interrupted_batch:
            raise KeyboardInterrupt
        return views.mean((2, 3))


@pytest.fixture(autouse=True)  # so that no test downloads weights
def model(monkeypatch):
    model = MeanColourModel()
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=lambda *_, **__: model))
    return model


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "mes données", FILES)


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def generate_faces():
    """Each pixel's colour is its direction on a cube map, by the table in the OpenGL specification."""
    coordinates = (np.arange(128) + 0.5) / 64 - 1
    s, t = np.meshgrid(coordinates, coordinates)
    one = np.ones_like(s)
    directions = {
        "+X": (one, -t, -s),
        "-X": (-one, -t, s),
        "+Y": (s, one, t),
        "-Y": (s, -one, -t),
        "+Z": (s, -t, one),
        "-Z": (-s, -t, -one),
    }
    faces = [np.stack(directions[name], -1) for name in ("+Y", "+Z", "+X", "-Z", "-X", "-Y")]
    return [(127.5 + 127.5 * normalize(face)).round().astype(np.uint8) for face in faces]


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")  # without JPEG's noise


def write_views(directory, viewpoint, green=0, separator="_"):
    view_directory = directory / f"images/house1{separator}{viewpoint}"
    view_directory.mkdir(parents=True, exist_ok=True)
    for index in range(36):
        Image.new("RGB", (8, 6), (7 * index, green, 30)).save(view_directory / f"{index}.jpg", quality=100)
    return view_directory


def assert_view_colours(views, green):
    colours = 255 * (views * MeanColourModel.pretrained_cfg["std"] + MeanColourModel.pretrained_cfg["mean"])
    np.testing.assert_allclose(colours, [(7 * index, green, 30) for index in range(36)], atol=2)


@pytest.mark.parametrize("is_merged", [False, True])
def test_load_views_matches_simulator_projection(directory, is_merged):
    if is_merged:
        write_image(directory / SKYBOX_DIRECTORY / "c_skybox_small.jpg", np.hstack(generate_faces()))
    else:
        for index, face in enumerate(generate_faces()):
            write_image(directory / SKYBOX_DIRECTORY / f"c_skybox{index}_sami.jpg", face)
    [viewpoint] = images.find_viewpoints(directory, directory / "images")
    views = images.load_views(viewpoint, torch.device("cpu")).permute(0, 2, 3, 1).numpy()
    # OpenGL's camera looks along -z, and the simulator's first row is OpenGL's lowest.
    _, height, width, _ = views.shape
    x, y = np.meshgrid(*[(np.arange(size) + 0.5) * 2 / size - 1 for size in (width, height)])
    rays = normalize(np.stack([x * 640 / 480, y, np.full_like(x, -1 / math.tan(math.radians(30)))], -1))
    for index, (elevation, heading) in enumerate(itertools.product([-30, 0, 30], range(0, 360, 30))):
        house_to_camera = Rotation.from_euler("XZ", [elevation - 90, 180 + heading], degrees=True).as_matrix()
        error = np.abs(2 * views[index] - 1 - rays @ house_to_camera @ ROTATION)
        assert error.max() < 0.02  # one step of colour is 0.008
        assert error.mean() < 0.003


def test_images_reads_views_by_scan(directory):
    write_views(directory, "a", green=90, separator="/")
    run_data("images", directory)
    assert_view_colours(read_views(directory)["house1", "a"], 90)


def test_find_images_prefers_complete_layout(directory):
    (write_views(directory, "a") / "3.jpg").unlink()
    path = directory / SKYBOX_DIRECTORY / "a_skybox_small.jpg"
    write_image(path, np.zeros((4, 24, 3), np.uint8))
    assert images.find_images(directory / "images", "house1", "a") == [path]


def test_images_rejects_merged_skybox_of_other_shape(directory, capsys):
    write_image(directory / SKYBOX_DIRECTORY / "a_skybox_small.jpg", np.zeros((16, 32, 3), np.uint8))
    run_data("images", directory, status=2)
    assert "a_skybox_small.jpg: size is (32, 16), expected six" in capsys.readouterr().err
    assert not (directory / "features.tsv").exists()


def test_images_resumes_and_recomputes_only_changed_viewpoints(directory, model, capsys):
    for viewpoint, green in {"a": 0, "b": 50, "d": 100}.items():
        write_views(directory, viewpoint, green)
    model.interrupted_batch = 3
    run_data("images", directory, status=130)
    assert not (directory / "features.tsv").exists()
    write_views(directory, "b", 200)
    run_data("images", directory)
    assert model.batch_count == 3 + 2
    views = read_views(directory)
    assert len(views) == 3
    for viewpoint, green in {"a": 0, "b": 200, "d": 100}.items():
        assert_view_colours(views["house1", viewpoint], green)
    assert read_label(directory) == "ResNet-18 features"
    assert {path.name for path in directory.glob("features.*")} == {"features.tsv", "features.json"}
    assert "3 of 6 in house1, 6 of 6 in château 3, 6 of 6 in house2" in capsys.readouterr().err


def test_images_never_replaces_features(directory, model, capsys):
    write_views(directory, "a")

    def write_features(*_):
        write_files(directory, {"features.tsv": b"the user's own"})

    model.register_forward_hook(write_features)
    run_data("images", directory, status=2)
    assert "features.tsv: already exists" in capture_data_error(capsys, "images", directory)
    assert (directory / "features.tsv").read_bytes() == b"the user's own"
    assert not (directory / "features.json").exists()


def test_images_rejects_second_writer(directory, capsys):
    write_views(directory, "a")
    with emnav.lock_directory(directory):
        run_data("images", directory, status=2)
    assert "another process" in capsys.readouterr().err
    assert not list(directory.glob("features.*"))


@pytest.mark.parametrize(
    ("case", "expected_text"),
    [("column_major_poses", "row-major"), ("repeated_viewpoint", "twice"), ("flags_as_text", "flag")],
)
def test_images_rejects_invalid_graph(directory, capsys, case, expected_text):
    shutil.copy(Path(__file__).parent / f"cases/graphs/{case}.json", get_graph_path(directory, "house1"))
    assert expected_text in capture_data_error(capsys, "images", directory)


def test_images_rejects_nan_rotation(directory, capsys):
    path = get_graph_path(directory, "house1")
    path.write_text(path.read_text().replace(str(ROTATION[0, 0]), "NaN", 1))
    assert "not a finite 4x4 matrix" in capture_data_error(capsys, "images", directory)


def test_images_names_missing_and_truncated_images(directory, capsys, monkeypatch):
    assert "{scan}_{viewpoint}/{index}.jpg" in capture_data_error(capsys, "images", directory)
    for scan in "house2", "château 3":
        get_graph_path(directory, scan).unlink()
    for viewpoint in "abcdef":
        write_views(directory, viewpoint)
    path = directory / "images/house1_a/17.jpg"
    path.write_bytes(path.read_bytes()[:-10])
    assert f"{path}: cut off" in capture_data_error(capsys, "images", directory)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "timm", None)
        assert "pip install timm" in capture_data_error(capsys, "images", directory)
    path.unlink()
    assert f"{path}: missing" in capture_data_error(capsys, "images", directory)
    assert not (directory / "features.tsv").exists()
