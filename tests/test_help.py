"""Every command's help. argparse validates help strings differently in each Python version."""

import sys

import pytest
from cli_helpers import capture_cli_error

import emnav
import gridworld
from emnav_suite import __main__ as suite

SUITE_COMMANDS = [
    "",
    *suite.COMMANDS,
    *(f"data {step}" for step in ("download", "captions", "convert", "images", "label")),
    "bench emnav",
    "bench gridworld",
]
COMMANDS = [
    *((suite, command) for command in SUITE_COMMANDS),
    *((emnav, command) for command in ("", "train", "train --recipe improved", "eval", "show")),
    *((gridworld, command) for command in ("", "train", "show")),
]


@pytest.mark.parametrize(("module", "command"), COMMANDS)
def test_help_prints_and_exits_with_status_0(module, command, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        module.main([*command.split(), "--help"])
    assert "--help" in capsys.readouterr().out


def test_convert_without_h5py_names_the_python_version(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "emnav_suite.data.hdf5", raising=False)
    message = capture_cli_error(capsys, suite.main, "data", "convert", tmp_path)
    assert "pip install h5py" in message and "Python 3.14" in message
