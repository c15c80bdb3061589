"""`data download`, against a server on 127.0.0.1."""

import base64
import io
import struct
import subprocess
import sys
import threading
import time
import zipfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from data_helpers import (
    FILES,
    SCANS,
    VIEWPOINTS,
    capture_data_error,
    limit_file_size,
    read_files,
    read_label,
    read_views,
    run_data,
    write_files,
)

import emnav
from emnav_suite.__main__ import main
from emnav_suite.data import http

ZIP = "ResNet-152-imagenet.zip"
PARTIAL_ZIP = ZIP + ".partial"
GRAPH = "connectivity/house2_connectivity.json"
FEATURE_FILES = {f"{name}.{suffix}" for name in ("features", "tourist", "guide") for suffix in ("tsv", "json")}
HTML = b"<!DOCTYPE html><html>This file was deleted</html>"
VIEWS = np.random.default_rng(0).normal(size=(36, 64)).astype("<f4")
TSV = b"house1\ta\t640\t480\t60\t" + base64.b64encode(VIEWS.tobytes()) + b"\r\n"
RESNET = ("--accept-terms", "--features", "resnet")


def create_archive(content=TSV):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._ResNet-152-imagenet.tsv", "attributes")
        archive.writestr("ResNet-152-imagenet.tsv", content)
    return buffer.getvalue()


ARCHIVE = create_archive()


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = unquote(urlsplit(self.path).path[1:])
        start = int(self.headers.get("Range", "0").strip("bytes=-")) if server.supports_ranges else 0
        server.requests.append((name, start))
        server.last_request = self
        if server.queued_responses.get(name):
            status, headers = server.queued_responses[name].pop(0)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            return self.end_headers()
        if name not in server.files:
            return self.send_error(404)
        if start and start >= len(server.files[name]):
            return self.send_error(416)
        body = server.files[name][start:]
        self.send_response(206 if start else 200)
        if server.sends_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if name == server.truncated_name else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)  # so that no test can reach the publishers
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files = FILES | {ZIP: ARCHIVE}
        server.requests = []
        server.queued_responses = {}
        server.truncated_name = None
        server.supports_ranges = True
        server.sends_length = True
        monkeypatch.setenv("EMNAV_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def empty_directory(tmp_path):
    return tmp_path / "mes données"


@pytest.fixture
def directory(empty_directory):
    return write_files(empty_directory, FILES)


@pytest.fixture
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr(http, "time", SimpleNamespace(sleep=delays.append))
    return delays


def test_download_completes_directory_and_requests_nothing_twice(empty_directory, server):
    run_data("download", empty_directory, "--accept-terms")
    files = read_files(empty_directory)
    assert files.items() >= FILES.items()
    assert files.keys() - FILES.keys() == FEATURE_FILES
    server.requests.clear()
    run_data("download", empty_directory)
    assert not server.requests
    assert read_files(empty_directory) == files
    for views, label in {"same": "caption features", "different": "object features and scene features"}.items():
        data = emnav.load_data(empty_directory, emnav.configure(views=views))
        assert data.description == "your own houses, " + label


def test_download_requires_accepted_terms(empty_directory, server, capsys, monkeypatch):
    assert "--accept-terms" in capture_data_error(capsys, "download", empty_directory)
    answers = iter(["no\n", "\n", "", "Yes\n"])
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=answers.__next__))
    for _ in range(3):
        run_data("download", empty_directory, status=2)
    assert not server.requests
    assert not empty_directory.exists()
    run_data("download", empty_directory, "--features", "none")
    assert read_files(empty_directory) == {name: FILES[name] for name in FILES if "captions" not in name}


def test_download_reads_file_url(directory, tmp_path):
    write_files(directory, {ZIP: ARCHIVE})
    copy = write_files(tmp_path / "copy", {PARTIAL_ZIP: ARCHIVE[:100]})
    run_data("download", copy, *RESNET, "--mirror", directory.as_uri())
    assert read_files(copy).items() >= {GRAPH: FILES[GRAPH], ZIP: ARCHIVE, "features.tsv": TSV}.items()


def test_download_uses_proxy_from_environment(empty_directory, server, monkeypatch):
    """The server is its own proxy: only a request to a proxy has the whole URL, and its credentials."""
    monkeypatch.setenv("http_proxy", f"http://user:secret@127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr("urllib.request._opener", None)  # urlopen reads the proxies once
    run_data("download", empty_directory, "--accept-terms", "--features", "none")
    assert server.last_request.path.startswith("http://127.0.0.1:")
    assert server.last_request.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"user:secret").decode()


@pytest.mark.parametrize("name", ["r2r/R2R_val_seen.json", GRAPH, "captions/house2.json", ZIP])
@pytest.mark.parametrize("fault", ["404", "HTML page", "JSON page", "truncated", "truncated with no length"])
def test_download_failure_names_file_that_can_be_saved_by_hand(empty_directory, server, capsys, name, fault):
    argv = ["download", empty_directory, "--accept-terms", "--features", "resnet" if name == ZIP else "captions"]
    content = server.files.pop(name)
    if fault != "404":
        server.files[name] = {"HTML page": HTML, "JSON page": b'{"error": "too many requests"}'}.get(fault, content)
    if "truncated" in fault:
        server.truncated_name = name
        server.sends_length = fault == "truncated"
    line = capture_data_error(capsys, *argv)
    assert f"{empty_directory / name}: not downloaded" in line
    assert f"{server.server_port}/{name} under that name" in line
    assert " --" not in line
    assert not (empty_directory / name).exists()
    assert not (empty_directory / "features.tsv").exists()

    write_files(empty_directory, {name: content})
    run_data(*argv)
    assert (empty_directory / "features.tsv").exists()
    assert len(server.requests) == len(set(server.requests))
    assert not list(empty_directory.rglob("*.partial"))


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("sends_length", [True, False])
def test_download_resumes_truncated_archive(directory, server, capsys, supports_ranges, sends_length):
    server.truncated_name = ZIP
    server.supports_ranges = supports_ranges
    server.sends_length = sends_length
    assert "cut off" in capture_data_error(capsys, "download", directory, *RESNET)
    server.truncated_name = None
    run_data("download", directory, *RESNET)
    assert server.requests == [(ZIP, 0), (ZIP, len(ARCHIVE) // 2 if supports_ranges else 0)]
    assert (directory / "features.tsv").read_bytes() == TSV
    assert read_label(directory) == "ResNet-152 features"


@pytest.mark.parametrize("supports_ranges", [True, False])  # with ranges, a short page gives a 416 first
@pytest.mark.parametrize("page", [HTML, b'{"error": "quota"}', b""])
def test_download_keeps_partial_archive_after_error_page(directory, server, capsys, supports_ranges, page):
    write_files(directory, {PARTIAL_ZIP: ARCHIVE[:5000]})
    server.files[ZIP] = page
    server.supports_ranges = supports_ranges
    assert "error page" in capture_data_error(capsys, "download", directory, *RESNET)
    assert (directory / PARTIAL_ZIP).read_bytes() == ARCHIVE[:5000]
    server.files[ZIP] = ARCHIVE
    server.supports_ranges = True
    run_data("download", directory, *RESNET)
    assert server.requests[-1] == (ZIP, 5000)
    assert (directory / "features.tsv").read_bytes() == TSV


def test_download_rejects_archive_resumed_from_other_bytes(directory, capsys):
    write_files(directory, {PARTIAL_ZIP: ARCHIVE[:1000] + bytes(1000)})
    assert f"{ZIP}: damaged" in capture_data_error(capsys, "download", directory, *RESNET)
    assert not list(directory.glob("features.*"))
    (directory / ZIP).rename(directory / PARTIAL_ZIP)  # a range from its end gives a 416
    run_data("download", directory, *RESNET)
    assert (directory / "features.tsv").read_bytes() == TSV


@pytest.mark.parametrize(("offset", "value"), [(10, 9), (8, 1)], ids=["Deflate64", "password"])
def test_download_keeps_archive_that_python_cannot_unpack(directory, server, capsys, offset, value):
    archive = bytearray(ARCHIVE)
    struct.pack_into("<H", archive, archive.rindex(b"PK\x01\x02") + offset, value)
    server.files[ZIP] = bytes(archive)
    line = capture_data_error(capsys, "download", directory, *RESNET)
    assert "unpack it with another tool" in line
    assert read_files(directory) == FILES | {ZIP: archive}
    write_files(directory, {"features.tsv": TSV})
    run_data("download", directory, *RESNET)


@pytest.mark.parametrize(
    ("second_row", "expected_text"), [(b"house1\tb\n", "line 2"), (TSV, "twice")], ids=["short", "same"]
)
def test_download_rejects_archive_of_invalid_features(directory, server, capsys, second_row, expected_text):
    server.files[ZIP] = create_archive(TSV + second_row)
    assert expected_text in capture_data_error(capsys, "download", directory, *RESNET)
    assert not list(directory.glob("features.*"))


@pytest.mark.parametrize(
    "content",
    [HTML, b"", b"[]", FILES["r2r/R2R_train.json"][:-9], FILES["r2r/R2R_train.json"].replace(b"house1", b"../house1")],
    ids=["HTML", "empty", "no episodes", "truncated", "scan with a path"],
)
def test_download_keeps_and_names_invalid_existing_file(directory, capsys, content):
    write_files(directory, {"r2r/R2R_train.json": content})
    files = read_files(directory)
    assert "R2R_train.json: " in capture_data_error(capsys, "download", directory, "--accept-terms")
    assert read_files(directory) == files


@pytest.mark.parametrize("failing_splits", [["train"], ["train", "val_seen", "val_unseen"]])
def test_download_skips_cvdn_and_retries_it_later(empty_directory, server, capsys, failing_splits):
    server.files["cvdn/train.json"] = HTML
    for split in failing_splits[1:]:
        del server.files[f"cvdn/{split}.json"]
    for options in ["--accept-terms"], []:  # a directory that lacks only these needs no terms either
        run_data("download", empty_directory, *options)
        warnings = capsys.readouterr().err.splitlines()
        assert len(warnings) == len(failing_splits)
        assert str(empty_directory / "cvdn/train.json") in warnings[0]
    failing_names = {f"cvdn/{split}.json" for split in failing_splits}
    assert read_files(empty_directory).keys() == FEATURE_FILES | FILES.keys() - failing_names
    server.files |= FILES
    run_data("download", empty_directory, "--accept-terms")
    assert read_files(empty_directory).keys() == FEATURE_FILES | FILES.keys()


def test_run_all_continues_without_cvdn(empty_directory, server, tmp_path, capsys):
    server.files = {name: FILES[name] for name in FILES if not name.startswith("cvdn")}
    options = ["--download", "--accept-terms", "--data", empty_directory, "--preset", "smoke", "--out", tmp_path]
    assert main(["all", *options, "--list"]) == 0
    output = capsys.readouterr()
    assert " job emnav " in output.out
    assert "--dataset cvdn" not in output.out
    assert "--no-cvdn" not in output.err


def test_download_rejects_invalid_cvdn_file_unless_no_cvdn(empty_directory, server, capsys):
    write_files(empty_directory, {"cvdn/train.json": HTML})
    line = capture_data_error(capsys, "download", empty_directory, "--accept-terms")
    assert str(empty_directory / "cvdn/train.json") in line
    assert "not a list of CVDN episodes" in line
    run_data("download", empty_directory, "--accept-terms", "--no-cvdn")
    assert not [name for name, _ in server.requests if name.startswith("cvdn")]


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
def test_download_retries_transient_status(empty_directory, server, delays, status):
    server.queued_responses[GRAPH] = [(status, {})]
    run_data("download", empty_directory, "--accept-terms", "--features", "none")
    assert server.requests.count((GRAPH, 0)) == 2
    assert (empty_directory / GRAPH).read_bytes() == FILES[GRAPH]


def test_download_honours_retry_after(empty_directory, server, delays):
    date = formatdate(time.time() + 60, usegmt=True)
    server.queued_responses[GRAPH] = [
        (429, {"Retry-After": "7"}),
        (503, {"Retry-After": date}),
        (429, {}),
        (503, {"Retry-After": "soon"}),
    ]
    run_data("download", empty_directory, "--accept-terms", "--features", "none")
    assert delays == [7, pytest.approx(55, abs=5), 8, 16]
    assert (empty_directory / GRAPH).read_bytes() == FILES[GRAPH]


@pytest.mark.parametrize(
    ("status", "headers", "expected_delays", "expected_text"),
    [
        (429, {"Retry-After": "1"}, [1] * 4, "try again in 5 minutes"),
        (429, {}, [0, 4, 8, 16], "try again in 5 minutes"),
        (429, {"Retry-After": "3600"}, [], "try again in 60 minutes"),
        (429, {"Retry-After": "86400"}, [], "try again in 1440 minutes"),
        (403, {"Retry-After": "1"}, [], "403"),
    ],
)
def test_download_limits_retries(
    empty_directory, server, delays, capsys, status, headers, expected_delays, expected_text
):
    server.queued_responses["r2r/R2R_train.json"] = [(status, headers)] * 100
    run_data("download", empty_directory, "--accept-terms", status=2)
    assert delays == expected_delays
    assert len(server.requests) == len(expected_delays) + 1
    assert expected_text in capsys.readouterr().err.splitlines()[-1]


def test_download_makes_only_missing_caption_features(directory):
    run_data("captions", directory)
    files = read_files(directory)
    for path in *directory.glob("tourist.*"), *directory.glob("guide.*"):
        path.unlink()
    modified_time = (directory / "features.tsv").stat().st_mtime_ns
    run_data("download", directory)
    assert read_files(directory) == files
    assert (directory / "features.tsv").stat().st_mtime_ns == modified_time


def test_download_rejects_second_writer_but_not_a_killed_one(directory, capsys):
    (directory / "r2r/R2R_val_seen.json").unlink()
    code = "import sys, emnav\nwith emnav.lock_directory(emnav.Path(sys.argv[1])):\n    print(flush=True)\n    input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, directory], cwd=Path(emnav.__file__).parent, **pipes) as writer:
        writer.stdout.readline()
        write_files(directory, {"features.tsv.partial": b"half a row", "r2r/R2R_val_seen.json.partial": b"[{"})
        files = read_files(directory)
        for argv in ["download", "--accept-terms"], ["captions"]:
            assert "another process" in capture_data_error(capsys, *argv, directory)
        assert read_files(directory) == files
        writer.kill()
    run_data("download", directory, "--accept-terms")
    assert len(read_views(directory)) == len(SCANS) * len(VIEWPOINTS)
    assert not list(directory.rglob("*.partial"))
    with emnav.lock_directory(directory):  # a complete directory is only read
        run_data("download", directory)


def test_download_never_replaces_features(directory, capsys):
    run_data("captions", directory)
    assert "holds caption features" in capture_data_error(capsys, "download", directory, *RESNET)
    write_files(directory, {"features.tsv": TSV})
    files = read_files(directory)
    for kind in "captions", "resnet":
        run_data("download", directory, "--accept-terms", "--features", kind)
    assert read_files(directory) == files


@pytest.mark.parametrize(("kind", "failing_name"), [("captions", "features.tsv"), ("resnet", ZIP)])
def test_download_leaves_no_truncated_file_on_full_disk(directory, capsys, kind, failing_name):
    argv = ["download", directory, "--accept-terms", "--features", kind]
    with limit_file_size(4000):
        line = capture_data_error(capsys, *argv)
    assert f"{failing_name}: " in line
    assert "too large" in line
    assert read_files(directory).keys() - FILES.keys() <= {PARTIAL_ZIP}
    run_data(*argv)
    assert (directory / "features.tsv").stat().st_size > 4000
