"""Open emnav.py's runs of formats 1 and 2. Their networks are those of `improved`.

Like `improved`, this does not import emnav.
"""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from emnav_suite import improved

# Format 1 did not store these settings. The values are what its agents did.
FORMAT_1_SETTINGS = {
    "bayes": False,
    "books": 1,
    "best_guess": False,
    "linear_updates": 0,
    "symbol_gain": 40.0,
    "idling": True,
    "newest_first": True,
}
# Parts of a state_dict key: formats 1 and 2 -> format 3.
RENAMED_KEYS = {
    "ask": "query_proj",
    "answer": "output_proj",
    "attend": "self_attention",
    "consult": "cross_attention",
    "expand": "mlp_in",
    "contract": "mlp_out",
    "embed_view": "view_proj",
    "embed_move": "action_proj",
    "embed_heard": "encoder_embedding",
    "embed_said": "decoder_embedding",
    "head": "output_head",
}
CODEBOOK_TABLES = ("encoder_embedding", "decoder_embedding", "output_head")


def rename_key(key: str) -> str:
    return ".".join(RENAMED_KEYS.get(part, part) for part in key.split("."))


def read_training_scans(data_directory: str | None, dataset: str) -> set[str]:
    """Return the houses of the training split, or none if the data directory has moved."""
    for name in (f"{dataset}/train.json", "r2r/R2R_train.json"):
        if data_directory and (path := Path(data_directory, name)).exists():
            return {episode["scan"] for episode in json.loads(path.read_bytes())}
    return set()


def migrate_run(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a metrics.json or checkpoint.pt of format 1 or 2 with what format 3 needs to open it."""
    source_format = saved["format"]
    stored = saved["settings"]
    defaults = {option.name: option.default for option in fields(improved.Settings)}
    settings = defaults | {name: value for name, value in stored.items() if name in defaults}
    settings["turns"] = 20 if settings["dataset"] == "cvdn" else 10
    migrated = saved | {"format": 3, "source_format": source_format, "model": "improved", "settings": settings}
    if settings["recipe"] == "paper":
        migrated["label"] = f"; format {source_format}'s networks, not today's --recipe paper"
    if source_format == 1:
        settings.update(FORMAT_1_SETTINGS)
        migrated["retired"] = {name: stored[name] for name in stored if name not in defaults}

    if "agents" in saved:
        weights = {rename_key(key): weight for key, weight in saved["agents"].items()}
        if source_format == 1:  # it had one codebook, and one feature file
            for key in weights:
                if key.endswith(CODEBOOK_TABLES):
                    weights[key] = weights[key].unsqueeze(-4)
            migrated["whitening"] = [saved["whitening"]]
            # It stored no digest, so open_run checks a data directory by its houses.
            migrated["digest"] = None if saved["folder"] else ""
            migrated["training_scans"] = read_training_scans(saved["folder"], stored["dataset"])
        migrated["agents"] = weights
        migrated.setdefault("house_means", {})
        migrated["log"] = [{"stage": stage} for stage, curve in saved["curves"].items() for _ in curve]
    return migrated
