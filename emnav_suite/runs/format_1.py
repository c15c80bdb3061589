"""What the runs of release 0.2.0 (format 1) stored in other ways: their overrides, and the controls."""

from emnav_suite.experiments.table import Json

# Its defaults, then its derived defaults. Today's differ, so only these give a run's overrides.
# fmt: off
NAVIGATION: Json = {
    "recipe": "improved", "preset": "quick", "dataset": "r2r", "seed": 0, "generated_houses": 72,
    "dialog": "always", "rho": 0.5, "vocab": 26, "length": 12, "variable_length": False, "length_penalty": 0.01,
    "layers": 1, "width": 64, "recency": True, "bfloat16": True,
    "localisation_updates": 300, "movement_updates": 300, "navigation_updates": 80,
    "pretraining_batch": 250, "navigation_batch": 50, "pretraining_rate": 4e-3, "navigation_rate": 1e-3,
    "listener": "likelihood", "credit": "symbol", "entropy": 0.01,
    "solo_pretraining": True, "belief_filter": True, "edge_geometry": True, "packing": True,
}
NAVIGATION_DERIVED: list[tuple[Json, Json]] = [
    ({"variable_length": True}, {"length": 20}),
    ({"recipe": "paper"}, {
        "listener": "sign", "credit": "message", "entropy": 0.0,
        "solo_pretraining": False, "belief_filter": False, "edge_geometry": False, "packing": False,
    }),
    ({"preset": "smoke"}, {
        "localisation_updates": 3, "movement_updates": 3, "navigation_updates": 1,
        "generated_houses": 3, "pretraining_batch": 20, "navigation_batch": 10,
    }),
    ({"preset": "full"}, {
        "localisation_updates": 20_000, "movement_updates": 20_000, "navigation_updates": 10_000,
        "layers": 3, "pretraining_batch": 50, "pretraining_rate": 1e-3,
    }),
]
GRIDWORLD: Json = {
    "recipe": "improved", "preset": "quick", "seeds": 10, "seed": 0,
    "maze": "tmaze", "view": "partial", "memory": False, "channel": "passive", "answers": 100,
    "steps": 2_000_000, "envs": 64, "rollout": 32, "features": 32, "lambda_": 0.9, "epsilon": 0.01,
    "gamma": 0.9, "learning_rate": 4e-3, "anneal": True, "advantage": 0.98, "temperature": 0.3,
    "distinct_words": 0.015, "free_messages": True, "ask_cost": 1.0, "whiten": True, "layer_norm": True,
    "dueling": True, "output_scale": 0.01, "skip": True, "recurrent_gain": 3.0,
}
GRIDWORLD_DERIVED: list[tuple[Json, Json]] = [
    ({"channel": "active", "view": "none", "memory": False}, {"ask_cost": 0.5}),
    ({"recipe": "paper"}, {
        "gamma": 0.99, "learning_rate": 1e-4, "anneal": False, "advantage": 0.0, "temperature": 0.0,
        "distinct_words": 0.0, "free_messages": False, "ask_cost": 1.0, "whiten": False, "layer_norm": False,
        "dueling": False, "output_scale": 1.0, "skip": False, "recurrent_gain": 1.0,
    }),
    ({"preset": "smoke"}, {"steps": 4096}),
    ({"preset": "full"}, {"steps": 30_000_000}),
]
# fmt: on
DEFAULTS = {"emnav": (NAVIGATION, NAVIGATION_DERIVED), "gridworld": (GRIDWORLD, GRIDWORLD_DERIVED)}


def migrate_metrics(method: str, metrics: Json) -> Json:
    """Return the keys to add to a metrics.json of format 1, as it was stored."""
    settings = metrics["settings"]
    defaults, derived_defaults = DEFAULTS[method]
    for condition, values in derived_defaults:
        if condition.items() <= settings.items():
            defaults = defaults | values
    # The recipe is always named, since emnav.py's default recipe has changed.
    added: Json = {"chosen": dict(sorted(settings.items() - defaults.items())) | {"recipe": settings["recipe"]}}
    for start in ("known", "unknown"):
        added |= {f"{start}-{channel}": {"SR": SR} for channel, SR in metrics.get(f"start_{start}", {}).items()}
    if "val_unseen" in metrics:
        added["one-turn"] = {"localisation": metrics["val_unseen"]["localisation"]}
    return added
