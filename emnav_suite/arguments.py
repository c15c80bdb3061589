"""Argument parsing that the commands share. A mistake is reported like any other bad input."""

import argparse
from pathlib import Path
from typing import NoReturn

from emnav import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1000):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1000, not {text!r}")
    return int(text)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="real houses (default: generated ones)")
    add("--device", default="auto", help="where emnav.py trains: auto, cpu, cuda or cuda:N")
    add("--jobs", type=parse_count, metavar="N", help="runs at once (default: one per core that has 2 GB of memory)")
    add("--list", action="store_true", help="print the missing runs as independent shell lines, and stop")
    add("--json", action="store_true", help="print the result as one JSON line")
