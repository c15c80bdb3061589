"""run_all.sh: which Python it selects, and what it passes to the suite."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs bash")


@pytest.fixture
def checkout(tmp_path):
    """run_all.sh with packages that have only a version. Its suite prints its arguments."""
    root = tmp_path / "a checkout"
    for directory in "emnav_suite", "bin", "packages", ".venv/bin":
        (root / directory).mkdir(parents=True)
    for name in "run_all.sh", "requirements.txt":
        shutil.copy(ROOT / name, root)
    (root / "emnav_suite/__init__.py").touch()
    (root / "emnav_suite/__main__.py").write_text("import sys; print(*sys.argv[1:], sep='\\n')")
    (root / ".venv/bin/python").write_text('#!/bin/sh\n[ "$1" = - ] || echo "in .venv"')
    (root / "bin/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" -B -S "$@"')
    for script in ".venv/bin/python", "bin/python3":
        (root / script).chmod(0o755)
    for name in re.findall(r"^\w+", (root / "requirements.txt").read_text(), re.M):
        set_version(root, name, "99")
    return root


def set_version(root, package, version):
    (root / f"packages/{package}.py").write_text(f"__version__ = {version!r}")


def run_script(root, *argv, script=None, status=0, **variables):
    """Return the lines of stdout, or of stderr if `status` is an error."""
    environment = {"PATH": f"{root / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(root / "packages"), **variables}
    environment["PIP_NO_INDEX"] = "1"
    command = ["bash", script or root / "run_all.sh", *argv]
    result = subprocess.run(command, cwd=root.parent, env=environment, text=True, capture_output=True)
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).splitlines()


def test_run_all_forwards_options_and_finds_data(checkout):
    defaults = ["all", "--out", str(checkout / "results")]
    assert run_script(checkout, "--out", "it's $here") == [*defaults, "--out", "it's $here"]
    assert run_script(checkout, "--download") == [*defaults, "--data", str(checkout / "data"), "--download"]
    (checkout / "data/connectivity").mkdir(parents=True)
    assert run_script(checkout) == [*defaults, "--data", str(checkout / "data")]


@pytest.mark.parametrize(("version", "expected"), [("2.9.1", "in .venv"), ("2.11.0", "all"), ("2.100.0+cpu", "all")])
def test_run_all_uses_venv_if_torch_is_too_old(checkout, version, expected):
    set_version(checkout, "torch", version)
    assert run_script(checkout)[0] == expected


def test_run_all_rejects_and_keeps_stale_venv(checkout):
    set_version(checkout, "torch", "1.0")
    python = checkout / ".venv/bin/python"
    python.unlink()
    python.symlink_to(checkout / "removed/python3")
    [line] = run_script(checkout, status=2)
    assert f"{checkout / '.venv'} no longer runs; delete" in line
    assert python.is_symlink()


def test_run_all_finds_checkout_from_sbatch_copy(checkout, tmp_path):
    spool = tmp_path / "spool"
    spool.mkdir()
    script = shutil.copy(checkout / "run_all.sh", spool / "slurm_script")
    expected = ["all", "--out", str(checkout / "results")]
    assert run_script(checkout, script=script, SLURM_SUBMIT_DIR=str(checkout)) == expected
    [line] = run_script(checkout, script=script, status=2, SLURM_SUBMIT_DIR=str(tmp_path))
    assert "no emnav checkout" in line
    assert sorted(tmp_path.iterdir()) == [checkout, spool]
    assert list(spool.iterdir()) == [script]
