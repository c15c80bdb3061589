"""Open gridworld.py's runs of formats 1 and 2. gridworld.py imports this, so it does not import gridworld."""

from typing import Any

import torch

# Settings that a format did not store. The values are what its agents did.
FORMAT_2_SETTINGS = {
    "progress_reward": 0.0,
    "one_ask": False,
    "distinct_goals": 1.0,
    "imitation": 0.2,
    "teacher_forcing": 1.0,
}
FORMAT_1_SETTINGS = {"vocab": 5, "random_starts": 0.0}
FORMAT_1_LSTM_DIM = 32


def fold_weights(weights: dict[str, torch.Tensor], dueling: bool, recurrent_gain: float) -> None:
    """Format 1 had a dueling head, a gain in the LSTM, and tanh(x / 2) for its g. All three are linear maps."""
    to_q_values = torch.cat([torch.eye(5) - 1 / 5, torch.ones(1, 5)]) if dueling else torch.eye(6, 5)
    gate_scale = torch.tensor([1, 1, 1, 0.5]).repeat_interleave(FORMAT_1_LSTM_DIM).diag()
    matrices = {
        "head": to_q_values,
        "lstm_input": gate_scale / recurrent_gain,
        "lstm_bias": gate_scale,
        "lstm_state": gate_scale * recurrent_gain,
    }
    weights |= {name: weights[name] @ matrices[part] for name in weights for part in matrices if part in name}
    weights["listener.dense"] = torch.cat([weights["listener.dense"], weights.pop("listener.hear")[:, 0]], 1)


def migrate_run(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a metrics.json or checkpoint.pt with what format 3 needs to open it."""
    settings = saved["settings"]
    settings.update(FORMAT_2_SETTINGS)
    if saved["gridworld_format"] == 1:
        settings.update(FORMAT_1_SETTINGS)
        saved["retired"] = {name: settings.pop(name) for name in ("dueling", "recurrent_gain")}
        if "weights" in saved:
            fold_weights(saved["weights"], **saved["retired"])
    return saved | {"gridworld_format": 3}
