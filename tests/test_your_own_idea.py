"""Run the commands of docs/your-own-idea.md at the smoke size, from an installed wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from suite_helpers import ROOT, read_metrics

PAGE = (ROOT / "docs" / "your-own-idea.md").read_text(encoding="utf-8")


def install_wheel(directory):
    """Build from a copy, since setuptools writes into the source tree. Returns the installation's directory."""
    source = directory / "source"
    for name in "emnav_suite", "docs":
        shutil.copytree(ROOT / name, source / name)
    for name in "emnav.py", "gridworld.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--ignore-requires-python"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", directory, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", directory / "site", *directory.glob("*.whl")], check=True)
    shutil.rmtree(source)
    return directory / "site"


def apply_diff(path, diff):
    source = path.read_text(encoding="utf-8")
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != excluded) for excluded in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    path.write_text(source, encoding="utf-8")


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_page_commands_give_a_table_a_curve_and_language_metrics(tmp_path):
    site = install_wheel(tmp_path)
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    search_path = os.pathsep.join([str(site / "bin"), os.path.dirname(sys.executable), os.defpath])
    environment = os.environ | {"PATH": search_path, "PYTHONPATH": str(site)}
    outputs = []
    for language, block in re.findall(r"```(sh|diff)\n(.*?)```", PAGE, re.S):
        if language == "diff":
            apply_diff(workspace / "my_idea.py", block)
            continue
        for command in block.replace("emnav-suite all", "emnav-suite all --preset smoke").splitlines():
            process = subprocess.run(
                command, shell=True, cwd=workspace, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stderr
            outputs.append(process.stdout)
    assert len(outputs) <= 5

    runs = [read_metrics(run) for run in workspace.glob("results/emnav/r2r-my_idea-*")]
    assert [run["settings"]["entropy_bonus"] for run in runs] == [0.1] * 3
    latex = (workspace / "results/latex/table1.tex").read_text(encoding="utf-8")
    assert r"reproduced & my\_idea & my\_idea minus reproduced" in latex
    mean_length = sum(run["val_unseen"]["TL"] for run in runs) / 3
    assert re.search(rf"unseen TL & .* & {mean_length:.2f} \$\\pm\$ \S+ & \S+ {{\[}}\S+, \S+\]", latex)
    assert (workspace / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert "topsim" in outputs[-1]
    assert re.search(r"\| mean +\| -?\d\.\d+ / -?\d\.\d+", outputs[-1])
