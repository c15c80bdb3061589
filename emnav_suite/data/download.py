"""Download the episodes, then the graphs and features of the houses that they name."""

import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile, ZipInfo

from tqdm import tqdm

from emnav import InputError, check_input, lock_directory, log_status
from emnav_suite.data import captions, layout
from emnav_suite.data.http import download_file
from emnav_suite.io import get_partial_path
from emnav_suite.labels import get_features_name, read_metadata

TERMS = "https://kaldir.vc.in.tum.de/matterport/MP_TOS.pdf"
NOTICE = "Matterport3D, and all that is made from it, is for non-commercial academic use under " + TERMS
RESNET_ZIP = "ResNet-152-imagenet.zip"
FEATURE_NAMES = {"captions": "caption features", "resnet": "ResNet-152 features"}
DROPBOX_KEYS = {
    "R2R_train.json": "hh5qec8o5urcztn",
    "R2R_val_seen.json": "8ye4gqce7v8yzdm",
    "R2R_val_unseen.json": "p6hlckr70a07wka",
    RESNET_ZIP: "o57kxh2mn5rkx4o",
}
DIRECTORY_URLS = {
    "connectivity": "https://raw.githubusercontent.com/peteanderson80/Matterport3DSimulator/"
    "589d091b111333f9e9f9d6cfd021b2eb68435925/connectivity/",
    "captions": "https://raw.githubusercontent.com/pbw-Berwin/LangNav/"
    "f2536e620a05cfba33083b16bc6140eed7213731/img_features/r2r_blip_DETR_vis2text/",
    "cvdn": "https://cvdn.dev/dataset/NDH/train_val/",
}


class DownloadError(InputError):
    """The cause is the server, the terms or the lock, and not a file in the data directory."""


def prompt_for_terms() -> bool:
    with tqdm.external_write_mode(sys.stderr):  # a progress bar would draw over the prompt
        print(NOTICE, "\nDo you accept these terms? [yes/no] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


@dataclass
class Downloader:
    directory: Path
    mirror: str | None
    terms_accepted: bool | None  # None until the user has been asked

    def get_url(self, path: Path) -> str:
        if self.mirror:
            return self.mirror.rstrip("/") + "/" + quote(path.relative_to(self.directory).as_posix())
        if path.name in DROPBOX_KEYS:
            return f"https://www.dropbox.com/s/{DROPBOX_KEYS[path.name]}/{path.name}?dl=1"
        return DIRECTORY_URLS[path.parent.name] + quote(path.name)

    def load_or_download(self, path: Path, load: Callable) -> Any:
        """Only a download takes the lock, so a complete directory may be read-only, or shared by many jobs."""
        partial_path = get_partial_path(path)
        if not path.exists():
            self.download(path, partial_path, load)
        elif partial_path.exists():  # the file was saved by hand after an interruption
            partial_path.unlink()
        try:
            return load(path)
        except InputError as error:
            raise InputError(f"{error}; delete it to download it again") from error

    def download(self, path: Path, partial_path: Path, validate: Callable) -> None:
        if self.terms_accepted is None:
            self.terms_accepted = sys.stdin.isatty() and prompt_for_terms()
        if not self.terms_accepted:
            raise DownloadError(f"{path}: not downloaded. {NOTICE}; read that, then add --accept-terms")
        url = self.get_url(path)
        is_zip = path.suffix == ".zip"
        try:
            with lock_directory(self.directory):
                path.parent.mkdir(exist_ok=True)
                try:
                    download_file(url, partial_path, is_zip)
                    validate(partial_path)
                    partial_path.replace(path)
                finally:
                    if not is_zip:  # an archive is kept for resuming
                        partial_path.unlink(missing_ok=True)
        except (OSError, HTTPException, ValueError, InputError) as error:
            message = f"{path}: not downloaded ({str(error).strip()}); run this again, or save {url} under that name"
            raise DownloadError(message) from error


@contextmanager
def skip_on_error(error_type: type[InputError]) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        log_status("Skipped an optional file.", error)


def find_feature_member(archive_path: Path) -> ZipInfo:
    """Return the largest .tsv file, since an archive made on macOS has a small one of the same name."""
    try:
        with ZipFile(archive_path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".tsv")]
        return max(members, key=lambda member: member.file_size)
    except (BadZipFile, ValueError) as error:
        raise InputError(f"{archive_path}: cut off, or not a zip archive of a .tsv file") from error


def extract_features(archive_path: Path, member: ZipInfo, path: Path) -> None:
    try:
        with lock_directory(path.parent), ZipFile(archive_path) as archive, archive.open(member) as file:
            rows = tqdm(io.BufferedReader(file), "extracting", unit=" rows", disable=None)  # type: ignore[type-var]
            layout.write_features(path, FEATURE_NAMES["resnet"], rows)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive_path}: damaged ({error}); delete it to download it again") from error
    except RuntimeError as error:  # Deflate64, or a password
        hint = "unpack it with another tool, such as 7-Zip, and save its .tsv file as"
        raise InputError(f"{archive_path}: Python cannot unpack it ({error}); {hint} {path}") from error


def download_caption_features(downloader: Downloader, scans: set[str]) -> None:
    if captions.find_pending_files(downloader.directory):
        for scan in tqdm(sorted(scans), "captions", disable=None):
            downloader.load_or_download(downloader.directory / f"captions/{scan}.json", captions.load_captions)
        captions.make_caption_features(downloader.directory)


def download_data(
    directory: Path,
    accept_terms: bool = False,
    features: str | None = None,
    cvdn: bool = True,
    mirror: str | None = None,
) -> None:
    """Without `features`, any existing features.tsv is used, and otherwise caption features are made."""
    feature_path = directory / "features.tsv"
    has_features = feature_path.exists()
    stored_name = read_metadata(feature_path).get("name")
    if has_features and features in FEATURE_NAMES and stored_name:
        name = get_features_name(layout.load_features(feature_path))
        is_other_kind = name in FEATURE_NAMES.values() and name != FEATURE_NAMES[features]
        check_input(not is_other_kind, "%s: holds %s; move it away for --features %s", feature_path, name, features)

    downloader = Downloader(directory, mirror or os.getenv("EMNAV_MIRROR"), accept_terms or None)
    scans = set()
    for path in layout.get_split_paths(directory, "r2r"):
        scans |= downloader.load_or_download(path, layout.load_scans)
    if cvdn:
        for path in layout.get_split_paths(directory, "cvdn"):
            with skip_on_error(DownloadError):  # R2R does not need it, but an invalid one would stop emnav.py
                scans |= downloader.load_or_download(path, layout.load_scans)
    for scan in tqdm(sorted(scans), "graphs", disable=None):
        downloader.load_or_download(layout.get_graph_path(directory, scan), layout.load_graph)

    if has_features:
        if features == "captions" or (not features and stored_name == FEATURE_NAMES["captions"]):
            with skip_on_error(InputError):  # only --views different needs the other two files
                download_caption_features(downloader, scans)
    elif features == "resnet":
        archive_path = directory / RESNET_ZIP
        extract_features(archive_path, downloader.load_or_download(archive_path, find_feature_member), feature_path)
    elif features != "none":
        download_caption_features(downloader, scans)
    print(f"{directory}: episodes and graphs for {len(scans)} houses")
