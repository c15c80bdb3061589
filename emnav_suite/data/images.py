"""The paper's features (Eq. 2): a frozen ResNet-18 over each viewpoint's 36 views, given or cut from its skybox."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from emnav import VIEW_ANGLE, VIEW_COUNT, InputError, check_input, choose_device, compute_digest, lock_directory
from emnav_suite.data import layout
from emnav_suite.io import open_atomically

MODEL = "hf-hub:timm/resnet18.a1_in1k"
WIDTH = 299  # the whole 4:3 view
HEIGHT = 224  # the model's training resolution
FOCAL_LENGTH = HEIGHT / 2 / math.tan(math.radians(30))  # for a vertical field of view of 60 degrees
FACE_SIZE = 512  # slightly finer than the views, so that sampling neither blurs nor aliases much
# Each layout's path template and image count, in order of preference.
IMAGE_LAYOUTS = {
    "{scan}_{viewpoint}/{index}.jpg": VIEW_COUNT,
    "{scan}/{viewpoint}/{index}.jpg": VIEW_COUNT,
    "{scan}/matterport_skybox_images/{viewpoint}_skybox{index}_sami.jpg": 6,
    "{scan}/matterport_skybox_images/{viewpoint}_skybox_small.jpg": 1,  # the six faces side by side
}

# Each face's right, down and forward vectors, in the axes of the pose, whose camera looks at face 3.
FACE_AXES = torch.tensor(
    [
        [[-1, 0, 0], [0, 0, -1], [0, -1, 0]],  # 0: above, with its bottom edge on face 1
        [[-1, 0, 0], [0, 1, 0], [0, 0, -1]],  # 1: behind
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],  # 2: to the left
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],  # 3: ahead
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],  # 4: to the right
        [[-1, 0, 0], [0, 0, 1], [0, 1, 0]],  # 5: below, with its top edge on face 1
    ],
    dtype=torch.float32,
)


class Viewpoint(NamedTuple):
    scan: str
    name: str
    rotation: list  # (3, 3), from the pose's axes to the house's
    image_paths: list[Path]


def find_images(image_directory: Path, scan: str, viewpoint: str) -> list[Path]:
    """Return the first complete layout's paths, or no paths if the viewpoint has no image."""
    missing_paths = []
    for template, count in IMAGE_LAYOUTS.items():
        paths = [image_directory / template.format(scan=scan, viewpoint=viewpoint, index=i) for i in range(count)]
        missing = [path for path in paths if not path.exists()]
        if not missing:
            return paths
        if missing != paths:
            missing_paths += missing
    if missing_paths:
        raise InputError(f"{missing_paths[0]}: missing, though its viewpoint has other images")
    return []


def find_viewpoints(directory: Path, image_directory: Path) -> list[Viewpoint]:
    graph_paths = layout.find_scan_files(directory / "connectivity", layout.GRAPH_SUFFIX)
    check_input(graph_paths, "%s: no graphs in connectivity/; run `data download --features none`", directory)
    viewpoints = []
    skipped = []
    for scan in tqdm(graph_paths, "finding images", disable=None):
        rotations = layout.load_rotations(graph_paths[scan])
        skipped_count = 0
        for name, rotation in rotations.items():
            if paths := find_images(image_directory, scan, name):
                viewpoints.append(Viewpoint(scan, name, rotation.tolist(), paths))
            else:
                skipped_count += 1
        if skipped_count:
            skipped.append(f"{skipped_count} of {len(rotations)} in {scan}")
    check_input(viewpoints, "%s: no viewpoint has %s", image_directory, " or ".join(IMAGE_LAYOUTS))
    layout.report_skipped("viewpoints with no images, by house", skipped)
    return viewpoints


def load_images(paths: list[Path], size: tuple[int, int], device: torch.device) -> Tensor:
    """Return (images, 3, height, width), from 0 to 1. A lone path is a merged skybox, and gives six images."""
    pixels = []
    for path in paths:
        try:
            with Image.open(path) as file:
                images = [file.convert("RGB")]
        except OSError as error:
            raise InputError(f"{path}: cut off, or not an image ({error})") from error
        if len(paths) == 1:  # cropped before resizing, which would blend adjacent faces
            width, height = file.size
            check_input(width == 6 * height, "%s: size is %s, expected six square faces in a row", path, file.size)
            images = [images[0].crop((left, 0, left + height, height)) for left in range(0, width, height)]
        pixels += [np.asarray(image.resize(size)) for image in images]
    return torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2) / 255


def compute_view_rays() -> Tensor:
    """Return each pixel's direction in the house, (36, height, width, 3)."""
    view_index = torch.arange(VIEW_COUNT)[:, None, None]
    heading = view_index % 12 * VIEW_ANGLE  # clockwise from +y
    elevation = (view_index // 12 - 1) * VIEW_ANGLE  # up is +z
    forward = torch.stack([heading.sin() * elevation.cos(), heading.cos() * elevation.cos(), elevation.sin()], -1)
    right = torch.stack([heading.cos(), -heading.sin(), 0 * heading], -1)
    x = (torch.arange(WIDTH) - (WIDTH - 1) / 2) / FOCAL_LENGTH
    y = (torch.arange(HEIGHT) - (HEIGHT - 1) / 2) / FOCAL_LENGTH
    return forward + x[:, None] * right + y[:, None, None] * torch.linalg.cross(forward, right)


def sample_skybox(skybox: Tensor, rays: Tensor) -> Tensor:
    """Skybox (6, 3, size, size) and rays (36, height, width, 3) in the pose's axes -> (36, 3, height, width)."""
    face_axes = FACE_AXES.to(rays.device)
    face_index = (rays @ face_axes[:, 2].T).argmax(-1)
    colours = torch.empty_like(rays)
    for face, image in enumerate(skybox):
        mask = face_index == face
        local_rays = rays[mask] @ face_axes[face].T  # (rays, 3): right, down, forward
        grid = local_rays[None, None, :, :2] / local_rays[:, 2:]  # from -1 to 1 across the face
        colours[mask] = F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T
    return colours.permute(0, 3, 1, 2)


def load_views(viewpoint: Viewpoint, device: torch.device) -> Tensor:
    if len(viewpoint.image_paths) == VIEW_COUNT:
        return load_images(viewpoint.image_paths, (WIDTH, HEIGHT), device)
    rays = compute_view_rays().to(device) @ torch.tensor(viewpoint.rotation, device=device)
    return sample_skybox(load_images(viewpoint.image_paths, (FACE_SIZE, FACE_SIZE), device), rays)


def load_resnet(device: torch.device) -> Callable:
    """Return a function from (views, 3, height, width), from 0 to 1, to the last layer's averages, (views, 512)."""
    try:
        import timm

        model = timm.create_model(MODEL, pretrained=True, num_classes=0).to(device).eval()
    except (OSError, RuntimeError) as error:  # no connection, or a torchvision that was built for another torch
        raise InputError(f"{MODEL}: not loaded ({' '.join(str(error).split())}); see docs/data.md") from error
    mean = torch.tensor(model.pretrained_cfg["mean"], device=device).view(3, 1, 1)
    std = torch.tensor(model.pretrained_cfg["std"], device=device).view(3, 1, 1)
    return lambda views: model((views - mean) / std)


def compute_cache_key(viewpoint: Viewpoint) -> str:
    """The key changes with the pose, the images or this module, so that no stale row is reused."""
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in viewpoint.image_paths]
    return compute_digest(viewpoint.scan, viewpoint.name, viewpoint.rotation, stats, Path(__file__).read_bytes())


@torch.inference_mode()
def make_image_features(directory: Path, image_directory: Path, device_name: str) -> None:
    path = directory / "features.tsv"
    layout.check_absent(path)
    viewpoints = find_viewpoints(directory, image_directory)
    device = choose_device(device_name)
    # Each row is a file until all are made, so that a kill loses one viewpoint's work.
    cache_directory = directory / "features.unfinished"
    rows = {cache_directory / compute_cache_key(viewpoint): viewpoint for viewpoint in viewpoints}
    with lock_directory(directory):
        encode = load_resnet(device)
        for row_path in tqdm([row_path for row_path in rows if not row_path.exists()], str(device), disable=None):
            viewpoint = rows[row_path]
            views = encode(load_views(viewpoint, device)).cpu().numpy()
            with open_atomically(row_path) as file:
                file.write(layout.format_feature_row(viewpoint.scan, viewpoint.name, views))
        layout.write_features(path, "ResNet-18 features", map(Path.read_bytes, rows))
        shutil.rmtree(cache_directory)
    print(f"{path}: ResNet-18 features for {len(viewpoints)} viewpoints")
