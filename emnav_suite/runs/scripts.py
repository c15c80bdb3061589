"""Load a user's edited copy of either script. Code is only ever run from a path that the user names."""

import functools
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from emnav import InputError, check_input
from emnav_suite.runs.loading import Run
from emnav_suite.runs.spec import Script


@functools.cache
def execute_source(path: Path, source: bytes) -> ModuleType:
    """Unlike an import, this ignores cached bytecode, which can be stale after a quick edit."""
    module = ModuleType(f"emnav_script_{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look up their module by name
    sys.path.append(str(path.parent))  # as `python FILE` does
    exec(compile(source, path, "exec"), vars(module))
    return module


def load_script(path: Path) -> Script:
    check_input(
        re.match(r"\w", path.stem), f"{path}: rename it to begin with a letter; a spreadsheet may see a formula"
    )
    source = path.read_bytes()
    try:
        module = execute_source(path.resolve(), source)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path.resolve())]
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{path}{''.join(lines[-1:])}: {cause}") from error
    check_input(hasattr(module, "CODE_HASH"), f"{path}: has no CODE_HASH; copy this release's emnav.py or gridworld.py")
    vars(module)["InputError"] = InputError  # so that the suite's handler catches the copy's errors
    return Script(path.stem, "gridworld" if hasattr(module, "MAZES") else "emnav", module.CODE_HASH, module)


def load_script_for_run(run: Run, script_path: Path | None) -> ModuleType:
    """Return the module whose code trained `run`. `script_path` is the value of --script."""
    code_hash = run.metrics.get("code")
    if script_path is None:
        message = f"{run.directory}: trained by an edited script (code {code_hash}); give that file as --script"
        check_input(not run.is_edited, message)
        return run.spec.paper.module
    script = load_script(script_path)
    # Earlier releases stored no hash, so there the user's word counts.
    is_same = script.method == run.spec.method and code_hash in (None, script.code_hash)
    check_input(is_same, f"{script_path}: its code is {script.code_hash}, but {code_hash} trained {run.directory}")
    return script.module
