"""Read a user's JSON, write a file atomically, and log progress."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from emnav import InputError


def read_json(path: Path, lines: bool = False) -> Any:
    """A JSON list or object. With `lines`, a file that has one on each line is read as a list of them."""
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), "replace")
    if not text.lstrip().startswith(("[", "{")):
        cause = f"not a JSON list or object: it begins {text.lstrip()[:20]!a}" if text.strip() else "empty"
        raise InputError(f"{path}: {cause}")
    try:
        return json.loads(raw)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: cut off, or not saved as UTF-8 ({error})") from error
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}: cut off or malformed ({error})") from error
        if not lines:
            raise InputError(f"{path}: more follows its JSON, at line {error.lineno}; it must be one value") from error
    values = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            values += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: neither one JSON value nor one on each line; see line {number}") from error
    return values


def get_partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that is renamed to `path` once it is complete. Parent directories are created."""
    if path.is_dir():
        raise InputError(f"{path}: a directory; name a file to write")
    partial = get_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("wb")
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:  # a full disk's error names no file
        raise InputError(f"{path}: not written ({error})") from error


def write_text(path: Path, text: str) -> None:
    with open_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_csv(path: Path, rows: Iterable[Iterable]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_text(path, text.getvalue())


def log(text: str, stream: TextIO | None = None) -> None:
    """Write a line to `stream`, or stderr. A closed terminal must not end the command."""
    stream = stream or sys.stderr
    try:
        stream.write(f"{text}\n")  # one call, since several threads write
        stream.flush()
    except OSError:  # the flush at exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
