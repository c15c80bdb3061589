"""Prepare real Matterport3D data for `--data DIR`. No command replaces a feature file, and each resumes."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emnav import InputError, check_input
from emnav_suite.data.captions import make_caption_features
from emnav_suite.data.download import TERMS, download_data
from emnav_suite.data.layout import load_features, write_metadata
from emnav_suite.labels import FEATURE_FILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, dest="step", metavar="download|captions|images|convert|label")
    download = commands.add_parser("download", help="download whatever DIR lacks")
    commands.add_parser("captions", help="make features.tsv, tourist.tsv and guide.tsv from captions")
    images = commands.add_parser("images", help="make features.tsv from view images or skyboxes")
    convert = commands.add_parser("convert", help="make features.tsv from an HDF5 file of HAMT's or DUET's")
    label = commands.add_parser("label", help="store the name that tables give an existing feature file")
    for command in commands.choices.values():
        command.add_argument("directory", type=Path, metavar="DIR")
    download.add_argument(
        "--features",
        choices=("captions", "resnet", "none"),
        help="made from captions (the default), the published ResNet-152 file (4 GB), or left for `images` to make",
    )
    download.add_argument("--accept-terms", action="store_true", help=f"accept {TERMS} without being asked")
    download.add_argument("--no-cvdn", dest="cvdn", action="store_false", help="R2R alone")
    download.add_argument(
        "--mirror",
        metavar="URL",
        help="a base URL with the layout of DIR (default: $EMNAV_MIRROR, or else the publishers')",
    )
    images.add_argument("--images", type=Path, metavar="IMAGE_DIR", help="the image directory (default: DIR/images)")
    images.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    convert.add_argument(
        "--from", dest="source", type=Path, metavar="FILE", help="default: the one .hdf5 or .h5 in DIR"
    )
    convert.add_argument("--to", choices=FEATURE_FILES, default="features.tsv", help="the file to make in DIR")
    convert.add_argument("--width", type=int, metavar="N", help="keep a view's first N columns (default: no logits)")
    label.add_argument("name", metavar="NAME", help='such as "ResNet-18 features"')
    label.add_argument("--file", choices=FEATURE_FILES, default="features.tsv", help="the file in DIR")


@contextmanager
def require_packages(hint: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{error}; this command needs: {hint}") from error


def run(args: argparse.Namespace) -> None:
    if args.step == "download":
        download_data(args.directory, args.accept_terms, args.features, args.cvdn, args.mirror)
    elif args.step == "captions":
        make_caption_features(args.directory)
    elif args.step == "label":
        check_input(args.name.strip() and args.name.isprintable(), "NAME must be one line of text, not %r", args.name)
        path = args.directory / args.file
        write_metadata(path, args.name, load_features(path))
        print(f"{path}: {args.name}")
    elif args.step == "images":
        with require_packages("pip install timm pillow"):
            from emnav_suite.data.images import make_image_features

            make_image_features(args.directory, args.images or args.directory / "images", args.device)
    else:
        with require_packages("pip install h5py, on Python 3.14 (h5py has no build for 3.15)"):
            from emnav_suite.data.hdf5 import convert_hdf5

            convert_hdf5(args.directory, args.source, args.to, args.width)
