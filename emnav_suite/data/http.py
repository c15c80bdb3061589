"""Download one URL to one file."""

import math
import sys
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

TIMEOUT_SECONDS = 60
MAX_RETRY_DELAY_SECONDS = 300
BLOCK_SIZE = 65536
ZIP_SIGNATURE = b"PK"
# urllib3 would cap Retry-After at six hours, and the error message gives the true delay.
RETRY = Retry(total=5, status_forcelist=(429, 500, 502, 503, 504), backoff_factor=2, retry_after_max=sys.maxsize)


def open_with_retries(request: Request) -> Any:
    """urllib3 is only the retry policy, since its client has neither file:// nor the environment's proxies."""
    retry = RETRY
    while True:
        try:
            return urlopen(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            error.close()
            if not retry.is_retry("GET", error.code):
                raise
            retry = retry.increment()
            delay = retry.get_backoff_time()
            with suppress(InvalidHeader):
                delay = retry.parse_retry_after(error.headers.get("Retry-After", ""))
            if not retry.total or delay > MAX_RETRY_DELAY_SECONDS:
                minutes = math.ceil(max(delay, MAX_RETRY_DELAY_SECONDS) / 60)
                raise ConnectionError(f"{error}; try again in {minutes} minutes") from error
            tqdm.write(f"{error}; retrying in {delay:.0f} s", sys.stderr)
            time.sleep(delay)


def download_file(url: str, path: Path, is_zip: bool, resume: bool = True) -> None:
    """Only a zip archive is resumed, since its checksum detects parts that do not belong together."""
    headers = {"User-Agent": "emnav"}
    if is_zip and resume and path.exists():
        headers["Range"] = f"bytes={path.stat().st_size}-"
    try:
        response = open_with_retries(Request(url, headers=headers))
    except HTTPError as error:
        if resume and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return download_file(url, path, is_zip, resume=False)
        raise
    with response:
        is_continuation = response.status == HTTPStatus.PARTIAL_CONTENT
        block = response.read(BLOCK_SIZE)
        if is_zip and not is_continuation and not block.startswith(ZIP_SIGNATURE):  # before `path` is truncated
            raise ConnectionError("the server sent an error page, not a zip archive")
        with path.open("ab" if is_continuation else "wb") as file:
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            with tqdm(total=total, initial=file.tell(), unit="B", unit_scale=True, leave=False, disable=None) as bar:
                while block:
                    bar.update(file.write(block))
                    block = response.read(BLOCK_SIZE)
            if file.tell() < total:
                raise ConnectionError(f"cut off after {file.tell():,} of {total:,} bytes")
