"""Measurements of trained agents, beyond the scores that a script records."""

import sys
from typing import Any


def get_script(instance: object) -> Any:
    """Return the module that defines an evaluator's or environment's class: our script, or a user's edited copy."""
    return sys.modules[type(instance).__module__]
