"""Is a learned language needed? Play R2R with a hand-coded channel of the same capacity, or with an unlimited one.

The Tourist encodes its panorama and the Guide an action, each by quantising its own features. Nothing learns by
gradient, and every parameter is fitted on the training houses.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import emnav
from emnav import GUIDE, TOURIST, House
from emnav_suite.analysis.statistics import average_metrics
from emnav_suite.arguments import Parser
from emnav_suite.improved import get_action_features

VOCAB_SIZE = 26
TURN_COUNT = 10
PACKINGS = ((1, 26), (2, 5), (4, 2))  # (digits per symbol, bins per digit), with at most VOCAB_SIZE combinations
EVIDENCE_WEIGHTS = (1, 0.3, 0.1, 0.03)  # of a Tourist's message in the Guide's belief
BELIEF_EPSILON = 1e-5  # the Guide may mispredict the Tourist's action, so no node is ruled out
STARTS = {"val_unseen": "known", "unknown-intact": "unknown", "movement": "tracked"}  # by key of metrics.json


@dataclass(frozen=True)
class Settings:
    length: int = 12
    unlimited: bool = False
    views: str = "same"
    seed: int = 0  # draws the projections and breaks ties
    preset: str = "quick"  # sets only the number of generated houses
    recipe: str = "improved"  # an action's features include its length and slope, as in that recipe
    dataset: str = "r2r"


class Quantiser(NamedTuple):
    """A speaker's code, and the listener's regression onto it. The last two fields are None for the same views."""

    axes: Tensor  # (features, digits)
    bin_edges: Tensor  # (digits, bins - 1)
    regression: Any = None  # (features + 1, digits); the last row is the intercept
    residual_std: Any = None  # (digits,)

    def quantise(self, projections: Tensor) -> Tensor:
        return (projections[..., None] >= self.bin_edges).sum(-1)

    def encode(self, features: Tensor) -> Tensor:
        """(..., features) -> (..., digits)."""
        return self.quantise(features @ self.axes)

    def predict(self, listener_features: Tensor) -> Tensor:
        """Return the listener's estimate of the speaker's projections."""
        if self.regression is None:
            return listener_features @ self.axes
        return F.pad(listener_features, (0, 1), value=1) @ self.regression

    def compute_log_likelihood(self, messages: Tensor, candidates: Tensor) -> Tensor:
        """log p(message | candidate), with Gaussian residuals: (m, digits) and (c, features) -> (m, c)."""
        if self.regression is None:
            return match_exactly(messages, self.encode(candidates))
        cdf = torch.special.ndtr((self.bin_edges - self.predict(candidates)[..., None]) / self.residual_std[:, None])
        probs = F.pad(F.pad(cdf, (1, 0)), (0, 1), value=1).diff().clamp(min=1e-7)  # (c, digits, bins)
        return torch.einsum("mdb,cdb->mc", F.one_hot(messages, probs.shape[2]).float(), probs.log())


def match_exactly(messages: Tensor, candidates: Tensor) -> Tensor:
    return (messages[:, None] == candidates).all(-1).float().log()


def compute_canonical_axes(features: Tensor, listener_features: Tensor) -> Tensor:
    """Canonical correlation analysis: the axes of `features`, from the best predicted by `listener_features`."""

    def decompose(points: Tensor) -> tuple:
        basis, singular_values, axes = torch.linalg.svd((points - points.mean(0)).double(), full_matrices=False)
        mask = singular_values > 1e-4 * singular_values[0]
        return basis[:, mask], singular_values[mask], axes[mask]

    basis, singular_values, axes = decompose(features)
    listener_basis, _, listener_axes = decompose(listener_features)
    # Both agents see an action's length and slope, so about 30 canonical correlations are exactly 1, and rounding
    # errors would select their axes. A fixed perturbation in feature space, far above those errors, selects them.
    noise = torch.randn(axes.shape[1], listener_axes.shape[1], generator=Generator().manual_seed(0)).double()
    correlation = basis.T @ listener_basis + 1e-7 * axes @ noise @ listener_axes.T
    return (axes.T / singular_values @ torch.linalg.svd(correlation).U * len(features) ** 0.5).float()


def fit_quantiser(features: Tensor, listener_features: Any, digits: int, bins: int, rng: Generator) -> Quantiser:
    """`listener_features` are the listener's for the same rows, or None if they are the same."""
    if listener_features is None:
        axes = torch.randn(features.shape[1], digits, generator=rng)
    else:
        axes = compute_canonical_axes(features, listener_features)[:, :digits]
    projections = features @ axes
    bin_edges = projections.sort(0).values[torch.arange(1, bins) * len(features) // bins].T
    if listener_features is None:
        return Quantiser(axes, bin_edges)
    inputs = F.pad(listener_features, (0, 1), value=1)
    regression = (torch.linalg.pinv(inputs.double(), rtol=1e-6) @ projections.double()).float()
    return Quantiser(axes, bin_edges, regression, (projections - inputs @ regression).std(0).clamp(min=1e-3))


class Codebook(NamedTuple):
    """The messages for one house's nodes and actions. The Tourist reads only the rows of its current node."""

    tourist_messages: Tensor  # (nodes, digits)
    compute_evidence: Callable  # the Guide's log p(message | node): (batch, digits) -> (batch, nodes)
    guide_messages: Tensor  # (nodes, actions, digits)
    expected_guide_messages: Tensor  # the Tourist's estimate of those


def get_move_mask(house: House) -> Tensor:
    """(nodes, actions): false for the stop action and for padding."""
    return house.action_mask & (torch.arange(house.action_mask.shape[1]) != emnav.STOP_ACTION)


class HandCodedBaseline(NamedTuple):
    node_quantiser: Quantiser
    action_quantiser: Quantiser
    evidence_weight: float = 1

    def build_codebook(self, house: House) -> Codebook:
        panoramas = house.views.mean(2)  # the mean is independent of the heading, so the Tourist needs no compass
        actions = get_action_features(house)
        sent = self.action_quantiser.encode(actions[GUIDE])
        expected = self.action_quantiser.quantise(self.action_quantiser.predict(actions[TOURIST]))
        return Codebook(
            self.node_quantiser.encode(panoramas[TOURIST]),
            lambda messages: (
                self.evidence_weight * self.node_quantiser.compute_log_likelihood(messages, panoramas[GUIDE])
            ),
            *((1 + digits) * get_move_mask(house)[..., None] for digits in (sent, expected)),  # symbol 0 is stop
        )


def build_unlimited_codebook(house: House) -> Codebook:
    panoramas = house.views[TOURIST].mean(1)
    actions = get_action_features(house)[GUIDE]
    return Codebook(panoramas, lambda messages: match_exactly(messages, panoramas), actions, actions)


def fit_baseline(houses: list, length: int, views: str, rng: Generator) -> HandCodedBaseline:
    panoramas = torch.cat([house.views.mean(2) for house in houses], 1)  # (2 agents, nodes, features)
    actions = torch.cat([get_action_features(house)[:, get_move_mask(house)] for house in houses], 1)
    if views == "same":
        return HandCodedBaseline(
            fit_quantiser(panoramas[TOURIST], None, length, VOCAB_SIZE, rng),
            fit_quantiser(actions[GUIDE], None, length, VOCAB_SIZE - 1, rng),
        )

    def select_best(candidates: list, count: Callable) -> HandCodedBaseline:
        return max(candidates, key=lambda baseline: sum(count(h, baseline.build_codebook(h)) for h in houses))

    action_quantiser = fit_quantiser(actions[GUIDE], actions[TOURIST], length, VOCAB_SIZE - 1, rng)
    # If the Guide's regression is poor, several coarse digits carry more information than one fine digit.
    quantisers = [fit_quantiser(panoramas[TOURIST], panoramas[GUIDE], n * length, bins, rng) for n, bins in PACKINGS]
    best = select_best([HandCodedBaseline(each, action_quantiser) for each in quantisers], count_localised_nodes)
    # A node's residual is the same at every visit, so repeated messages are not independent evidence.
    return select_best([best._replace(evidence_weight=weight) for weight in EVIDENCE_WEIGHTS], count_successes)


def decode_action(house: House, codes: Tensor, nodes: Tensor, messages: Tensor) -> Tensor:
    """Return the Tourist's action probabilities, (batch, actions). Ties are random: action indices are private."""
    distance = (codes[nodes] - messages[:, None]).abs().sum(-1).float().where(house.action_mask[nodes], torch.inf)
    is_nearest = distance == distance.amin(1, keepdim=True)
    return is_nearest / is_nearest.sum(1, keepdim=True)


def predict_belief(house: House, codes: Tensor, belief: Tensor, messages: Tensor) -> Tensor:
    """Return the Guide's belief, (episodes, nodes), after the Tourist has acted on `messages`."""
    episodes, nodes = belief.nonzero().T
    flow = belief[episodes, nodes, None] * decode_action(house, codes, nodes, messages[episodes])
    return torch.zeros_like(belief).index_put_((episodes[:, None], house.next_node[nodes]), flow, accumulate=True)


def rollout_episodes(
    house: House, codebook: Codebook, node: Tensor, goals: Tensor, start: str, rng: Generator
) -> Tensor:
    """Return the nodes visited from `node`, (episodes, TURN_COUNT + 1). `start` is as in `emnav.GameConfig`."""
    belief = torch.ones(len(node), len(house.next_node))
    nodes = [node]
    for turn in range(TURN_COUNT):
        evidence = codebook.compute_evidence(codebook.tourist_messages[node])
        belief = ((belief + BELIEF_EPSILON).log() + evidence).softmax(1)
        if start == "tracked" or (start == "known" and turn == 0):
            belief = F.one_hot(node, belief.shape[1]).float()
        location = belief.argmax(1)
        messages = codebook.guide_messages[location, house.optimal_action[goals, location]]
        belief = predict_belief(house, codebook.guide_messages, belief, messages)
        probs = decode_action(house, codebook.expected_guide_messages, node, messages)
        node = house.next_node[node, probs.multinomial(1, generator=rng)[:, 0]]
        nodes.append(node)
    return torch.stack(nodes, 1)


def count_localised_nodes(house: House, codebook: Codebook) -> int:
    predictions = codebook.compute_evidence(codebook.tourist_messages).argmax(1)
    return int((predictions == torch.arange(len(house.next_node))).sum())


def count_successes(house: House, codebook: Codebook) -> int:
    """Count the arrivals in ten fixed episodes of R2R's length, with the start known and with it unknown."""
    rng = Generator().manual_seed(0)
    pairs = (house.hop_count == house.hop_count.clamp(4, 6)).nonzero()
    if not len(pairs):
        return 0
    goals, starts = pairs[torch.randperm(len(pairs), generator=rng)[:10]].T
    ends = [rollout_episodes(house, codebook, starts, goals, start, rng)[:, -1] for start in ("known", "unknown")]
    return int((torch.stack(ends) == goals).sum())


def evaluate_baseline(data: emnav.Data, houses: dict, settings: Settings) -> dict:
    """Return val-unseen scores, under the keys of a trained run's."""
    rng = Generator().manual_seed(settings.seed)
    build_codebook: Callable = build_unlimited_codebook
    if not settings.unlimited:
        training_houses = [houses[scan] for scan in data.training_scans]
        build_codebook = fit_baseline(training_houses, settings.length, settings.views, rng).build_codebook
    localised_count = node_count = 0
    rows: dict = {key: [] for key in STARTS}
    for scan in dict.fromkeys(episode.scan for episode in data.episodes["val_unseen"]):
        nav_graph = data.nav_graphs[scan]
        index = nav_graph.viewpoint_to_index
        codebook = build_codebook(houses[scan])
        localised_count += count_localised_nodes(houses[scan], codebook)
        node_count += len(index)
        episodes = [episode for episode in data.episodes["val_unseen"] if episode.scan == scan]
        starts, goals = torch.tensor([(index[episode.start], index[episode.goal]) for episode in episodes]).T
        for key, start in STARTS.items():
            trajectories = rollout_episodes(houses[scan], codebook, starts, goals, start, rng)
            for episode, nodes in zip(episodes, trajectories, strict=True):
                path = [nav_graph.viewpoint_ids[node] for node in nodes]
                rows[key].append(emnav.compute_trajectory_metrics(episode, nav_graph, path))
    scores = {key: average_metrics(rows[key]) for key in rows}
    return scores | {"one-turn": {"localisation": 100 * localised_count / node_count}}


def compute_metrics(overrides: dict, data_directory: Path | None) -> dict:
    """Return the contents of metrics.json. It has no scores if the data has no val-unseen houses."""
    settings = Settings(**overrides)
    emnav.check_input(1 <= settings.length <= 64, "--length must be from 1 to 64")
    emnav.check_input(not settings.unlimited or settings.views == "same", "--unlimited needs --views same")
    data = emnav.load_data(data_directory, emnav.configure(preset=settings.preset, views=settings.views))
    houses = emnav.build_houses(data, [emnav.fit_whitening(data, features) for features in data.features])
    metrics = {
        "method": "hand-coded",
        "settings": asdict(settings),
        "chosen": overrides,
        "data": data.description,
        "digest": data.digest,
        "release": emnav.VERSION,
    }
    if "val_unseen" in data.episodes:
        metrics |= evaluate_baseline(data, houses, settings)
    return metrics


def load(path: Path) -> dict:
    return json.loads(path.read_bytes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="as for emnav.py (default: generated houses)")
    add("--out", type=Path, metavar="RUN", help="a directory for metrics.json")
    add("--length", type=int, help="symbols in a message (default: 12)")
    add("--unlimited", action="store_true", help="send the features themselves")
    add("--views", choices=("same", "different"))
    add("--preset", choices=("smoke", "quick", "full"), help="smoke generates fewer houses")
    add("--seed", type=int, help="draws the projections and breaks ties")
    try:
        overrides = vars(parser.parse_args(argv))
        run_directory = overrides.pop("out", None)
        data_directory = overrides.pop("data", None)
        metrics = compute_metrics(overrides, data_directory)
        if run_directory:
            with emnav.lock_directory(run_directory):
                emnav.save_atomically(run_directory / "metrics.json", metrics)
        print(json.dumps(metrics))
    except (emnav.InputError, OSError) as error:
        parser.exit(2, f"hand_coded: {error}\n")


if __name__ == "__main__":
    main()
