"""Load a finished run: the script's own files, and those that the suite stores beside them."""

import functools
import itertools
import json
import math
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import emnav
from emnav_suite.analysis import controls, protocol, traces
from emnav_suite.experiments.table import IMPROVED, NULL_PREFIX, PAPER, Column, Json
from emnav_suite.io import write_text
from emnav_suite.runs import format_1
from emnav_suite.runs.papers import INPUT_ERRORS, PAPERS, RELEASED_CODE_HASHES, get_code_hash
from emnav_suite.runs.spec import RunSpec, Script

METADATA_FILE = "suite.json"
TRACES = "traces"
PROTOCOLS = "protocols"
UNTRAINED_PAIRS = NULL_PREFIX + "scores"
EARLIER_NETWORKS = "earlier networks"  # emnav.py's paper recipe in formats 1 and 2
EDITED_SCRIPT = "edited script"


def read_suite_metadata(directory: Path) -> Json:
    """Return what docs/suite.md lists for suite.json."""
    metadata: Json = {"code": None, "controls": {}, "learning": {}}
    with suppress(OSError, ValueError, TypeError):  # whatever is lost is measured again
        metadata |= json.loads((directory / METADATA_FILE).read_bytes())
    return metadata


def write_suite_metadata(directory: Path, metadata: Json) -> None:
    write_text(directory / METADATA_FILE, json.dumps(metadata))


def read_traces(directory: Path) -> traces.Arrays:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), (directory / "traces.npz").open("rb") as file:
        return dict(np.load(file))
    return {}


def get_evaluation_hash(name: str) -> str:
    return get_code_hash({TRACES: traces, PROTOCOLS: protocol, UNTRAINED_PAIRS: protocol}.get(name, controls))


def is_evaluated(directory: Path, name: str) -> bool:
    """Whether the evaluation is stored, and today's code for it made it."""
    stored = read_traces(directory) if name == TRACES else read_suite_metadata(directory)["controls"].get(name, {})
    return str(stored.get("code")) == get_evaluation_hash(name)


@dataclass(eq=False)
class Run:
    directory: Path
    spec: RunSpec
    metrics: Json  # with the controls' scores
    code: str | None  # as RunSpec.code; None for a run of an earlier release that the suite did not make
    finished_at: float = 0
    metadata: Json = field(default_factory=dict)

    @property
    def settings(self) -> Json:
        """As they were used, whatever today's defaults are."""
        return self.metrics["settings"]

    @property
    def data_label(self) -> str:
        return self.metrics.get("data") or self.settings["maze"]

    @property
    def data_digest(self) -> str | None:
        """None for a navigation run of format 1."""
        if not self.spec.paper.uses_houses:
            return emnav.compute_digest(self.metrics["maze"])
        return self.metadata.get("data", self.metrics.get("digest"))

    @property
    def is_edited(self) -> bool:
        """Whether a script that is not of this release or an earlier one trained it."""
        our_hashes = None, get_code_hash(self.spec.paper.module), *itertools.chain(*RELEASED_CODE_HASHES.values())
        return self.metrics.get("code") not in our_hashes

    @functools.cached_property
    def row_settings(self) -> Json | None:
        """What our code makes of its overrides today. None if a setting, or its maze file, is gone."""
        with suppress(*INPUT_ERRORS, KeyError, TypeError, AttributeError):
            return self.spec.drop_seed(self.spec.settings)
        return None

    @functools.cached_property
    def provenance(self) -> str:
        """Empty for a run of today's code, and for one that `all --script` made."""
        if self.spec.script:
            return ""
        if self.is_edited and not self.metadata.get("code"):
            return EDITED_SCRIPT
        if self.metrics.get("model") == IMPROVED and self.settings["recipe"] == PAPER:
            return EARLIER_NETWORKS
        if self.metrics.get("source_format") == 1:
            return "release 0.2.0"
        if not self.code:
            return "unrecorded code"
        return "" if self.code == RunSpec(self.spec.method, {"recipe": self.settings["recipe"]}).code else "other code"

    @functools.cached_property
    def scores(self) -> Json:
        """The metrics, and for the gridworld what its episodes show. Only an active listener has scores for asks."""
        metrics = self.metrics
        if self.spec.paper.uses_houses:
            return metrics
        if self.is_edited:  # its environment may differ from ours, so its job analysed the episodes
            protocols = metrics.get(PROTOCOLS, {}) | {"episodes": []}
        else:
            protocols = analyze_episodes(self.spec.paper.module, self)
        scores = metrics["scores"] | protocols.get("scores", {})
        scores["steps_to_optimal"] = [steps or math.inf for steps in scores["steps_to_optimal"]]
        censored_steps = np.minimum(scores["steps_to_optimal"], metrics["curves"]["steps"][-1])
        scores["million_steps_to_optimal"] = (censored_steps / 1e6).tolist()
        if self.settings["channel"] == "active":
            scores["early_share_of_asks"] = protocol.compute_early_share(metrics["curves"]["training"]["asks"])
        else:
            for group in ("greedy", "epsilon_greedy", "protocol"):
                scores[group] = {name: values for name, values in scores.get(group, {}).items() if "asks" not in name}
        return metrics | {"heatmaps": []} | protocols | {"scores": scores}

    @functools.cached_property
    def arrays(self) -> traces.Arrays:
        return read_traces(self.directory)

    @functools.cached_property
    def similarity(self) -> np.ndarray:
        return traces.compute_similarity(self.arrays)

    def get_values(self, column: Column) -> dict[int, float]:
        """By seed, or for the gridworld by pair. What was not measured, or is NaN, is left out."""
        value: Any = self.scores
        if column.keys[0] == TRACES and "by_hops" in self.arrays:
            value = {TRACES: traces.summarise_traces(self.arrays["by_hops"], self.similarity)}
        for key in column.keys:
            if key not in value:
                return {}
            value = value[key]
        values = dict(enumerate(value)) if isinstance(value, list) else {self.settings["seed"]: value}
        seeds = [self.metrics["best_seed"]] if column.best else values
        return {seed: float(values[seed]) for seed in seeds if not math.isnan(values[seed])}


def transpose_rows(rows: list[dict]) -> Json:
    return {name: [row.get(name, math.nan) for row in rows] for name in set().union(*rows)}


def analyze_episodes(module: Any, run: Run) -> Json:
    """Replay a gridworld run's episodes.json in the environment of `module`."""
    episodes = []
    with suppress(*INPUT_ERRORS):  # the figures say that the file is missing
        episodes = module.load(run.directory / "episodes.json")
    env = module.MazeEnv(run.metrics["maze"], run.settings["view"])
    pairs = [list(pair) for _, pair in itertools.groupby(sorted(episodes, key=itemgetter("seed")), itemgetter("seed"))]
    protocols = [protocol.analyze_protocol(env, pair) for pair in pairs]
    scores = {
        "one_ask": transpose_rows([protocol.describe_one_ask(env, pair) for pair in pairs]),
        "look_ahead": [look_ahead for _, look_ahead in protocols],
        "protocol": transpose_rows([protocol.describe_protocol(env, pair) for pair in pairs]),
    }
    return {"scores": scores, "episodes": pairs, "heatmaps": [heatmaps for heatmaps, _ in protocols]}


def read_run(directory: Path) -> Run:
    path = directory / "metrics.json"
    metadata = read_suite_metadata(directory)
    with emnav.wrap_parse_errors(path, "not a run's metrics"):
        stored = json.loads(path.read_bytes())
        method = "gridworld" if "gridworld_format" in stored else stored.get("method", "emnav")
        metrics = PAPERS[method].module.load(path)
        metrics["settings"] |= stored["settings"]  # a script drops the settings that it no longer has
        if metrics.get("source_format") == 1:
            metrics |= format_1.migrate_metrics(method, stored)
        hashes = dict.fromkeys(metrics[key] for key in ("code", "model_code") if key in metrics)
        code = "-".join(hashes) or metadata["code"]
        if code != metadata["code"]:  # the run was trained again outside the suite
            metadata = {"controls": {}}
        metrics |= {name: control["scores"] for name, control in metadata["controls"].items()}
        script = Script(metadata["script"], method, metrics["code"]) if metadata.get("script") else None
        return Run(directory, RunSpec(method, metrics["chosen"], script), metrics, code, path.stat().st_mtime, metadata)
