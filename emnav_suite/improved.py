"""Our recipe for navigation: the model behind `emnav.py train --recipe improved`.

It has the model interface of emnav.py: `Settings`, `get_stages`, `Agents` and `SOURCE`. Equation
numbers are the paper's. Runs of formats 1 and 2 have these networks, whichever their recipe.

Each speaker's decoder is given what its message is about, on a linear path to a large output layer.
So an untrained speaker is already a usable code, and with the same views the listeners do nearly
all of the learning.

This module does not import emnav at run time: under `python emnav.py` that would load a second
copy. House tensors, episodes and the channel arrive as arguments.

Shapes: B episodes, K nodes, M actions per node, L symbols, V vocabulary size, D model width.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from emnav import Channel, EpisodeBatch, House

SOURCE = Path(__file__).read_text(encoding="utf-8")  # as imported; emnav.py hashes it

# ---------------------------------------------------------------------------------------- Settings
# The number of moves that one instruction has to cover, for each dialog strategy.
INSTRUCTION_SPANS = {"always": 1, "half": 2, "fifth": 5, "soft": 6, "beginning": 6, "never": 1}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run. Each field is a flag, and its comment is the flag's help."""

    recipe: str = "improved"  # or paper, which has other flags
    preset: str = "quick"  # smoke, quick or full
    dataset: str = "r2r"  # or cvdn
    seed: int = 0  # the same seed gives the same run on a CPU
    generated_houses: int = 72  # house count without --data
    views: str = "same"  # or different: each agent has its own features
    frozen_speakers: bool = False  # a control: only the listeners learn
    turns: int = 10  # turns in an episode; 20 on CVDN
    dialog: str = "always"  # or half, fifth, soft, beginning or never (Table 4)
    rho: float = 0.5  # soft dialog: talk if the top two actions are closer
    vocab: int = 26  # vocabulary size; 0 is --dialog never
    length: int = 12  # symbols in a message; 0 is --dialog never
    variable_length: bool = False  # a message may end before --length, then 20
    length_penalty: float = 0.01  # reward lost per symbol, if variable

    # Departures from the paper. Each is named again where it acts.
    listener: str = "likelihood"  # listeners learn by cross-entropy, or with sign by REINFORCE
    credit: str = "symbol"  # or message: what a reward is given to
    bayes: bool = True  # a listener normalises each symbol over the vocabulary
    books: int = 1  # codebooks, used in rotation; 5 with --dialog always
    newest_first: bool = True  # pooling starts with only the newest message
    belief_filter: bool = True  # the Guide carries its belief along the graph
    evidence: float = 1.0  # the weight of a message in that belief
    best_guess: bool = True  # the Guide instructs for its likeliest node
    edge_geometry: bool = True  # an action's features have its length and slope
    packing: bool = True  # with rare dialog, each move has its own symbols
    linear_updates: int = 150  # stage 0: per speaker, with no transformers
    recency: bool = True  # Eq. 4 and 14 learn a weight for each message age
    causal_history: bool = True  # a message does not attend to later ones
    head_scale: float = 4.0  # initial gain of DialDec's output layer
    any_distance: bool = True  # stage 2 starts 0 to 10 hops away, not 4 to 6
    idling: bool = False  # with no dialog the Tourist may also stop

    layers: int = 1  # layers in each transformer
    width: int = 64  # size of a token
    symbol_gain: float = 20.0  # scale of DialEnc's symbol embeddings
    localisation_updates: int = 8  # stage 1, Eq. 18
    movement_updates: int = 8  # stage 2, Eq. 19
    navigation_updates: int = 4  # stage 3, Eq. 20
    pretraining_batch: int = 250  # episodes per update before stage 3
    navigation_batch: int = 50  # episodes per update in stage 3
    linear_rate: float = 8e-3  # peak learning rate in stage 0
    pretraining_rate: float = 1e-3  # peak learning rate in stages 1 and 2
    navigation_rate: float = 1e-3  # peak learning rate in stage 3

    def __post_init__(self) -> None:
        if self.books > 1 and self.dialog != "always":
            raise ValueError(f"--books {self.books} needs --dialog always")

    @property
    def start(self) -> str:
        return "known" if self.dataset == "r2r" else "unknown"

    @property
    def packed_moves(self) -> int:
        """The number of moves that an instruction describes. Each needs at least one symbol."""
        return min(INSTRUCTION_SPANS[self.dialog], self.length) if self.packing else 1

    def get_derived_defaults(self) -> dict[str, Any]:
        """Return the defaults that follow from the task and the preset."""
        defaults: dict[str, Any] = {"symbol_gain": self.length * 5 / 3, "books": 5}
        if self.variable_length:
            defaults.update(length=20)
        if self.length < 12 or self.vocab < 26:
            defaults.update(linear_updates=3000 // max(self.length, 2))
        if self.dataset == "cvdn":
            defaults.update(turns=20)
        if self.dialog != "always":
            defaults.update(books=1, linear_updates=400, symbol_gain=self.length * 2 / 3)
        if self.views == "different":
            defaults.update(symbol_gain=self.length / 5, evidence=0.5, linear_updates=800)
        if self.preset == "smoke":
            defaults.update(localisation_updates=3, movement_updates=3, navigation_updates=1)
            defaults.update(generated_houses=3, pretraining_batch=20, navigation_batch=10)
            defaults.update(linear_updates=0)
        if self.preset == "full":
            defaults.update(localisation_updates=1000, movement_updates=1000)
            defaults.update(navigation_updates=100, layers=3, pretraining_batch=50)
        return defaults


# Those that emnav.ALLOWED_VALUES lacks, or that differ from it.
ALLOWED_VALUES = {
    "dialog": INSTRUCTION_SPANS,
    "credit": ("symbol", "message"),
    "books": (1, 10),
    "evidence": (0, 1),
    "layers": (0, 12),
    "symbol_gain": (0.01, 1000),
}


# ---------------------------------------------------------------------------------------- Networks
TOURIST, GUIDE = range(2)
VIEW_COUNT = 36
VIEW_ANGLE = math.pi / 6
FEATURE_DIM = 64
GEOMETRY_DIM = 32  # sines and cosines of an edge's length and slope, at 16 frequencies
STOP_ACTION = 0
ROUTE_LENGTH = 6  # L^p
NUM_HEADS = 2
RESIDUAL_SCALE = 0.1  # branches start at zero and grow slowly, so a linear code forms first
FOLLOW_PROBABILITY = 0.9  # in the belief filter: that a correct instruction is followed
BELIEF_EPSILON = 1e-5  # in the belief filter: the minimum probability of a node
Cache = dict[int, Tensor]  # layer index -> its normalised tokens so far


def get_action_features(house: House, edge_geometry: bool = True) -> Tensor:
    """Eq. 6: (2 agents, K, M, view + geometry + stop flag).

    Departure, --no-edge-geometry: a fifth of all edges share their view with another.
    """
    views, stop_flag = house.action_features.split(FEATURE_DIM, dim=-1)
    vector = house.edge_vector
    length = vector.norm(dim=-1, keepdim=True)
    slope = torch.atan2(vector[..., 2:], vector[..., :2].norm(dim=-1, keepdim=True))
    exponents = torch.arange(12, device=vector.device)
    phases = torch.cat([length * 1.3**exponents, slope * 3.0 ** exponents[1:5]], dim=-1)
    geometry = torch.cat([phases.sin(), phases.cos()], dim=-1).to(views.dtype) * (stop_flag == 0)
    if not edge_geometry:
        geometry.zero_()
    return torch.cat([views, geometry, stop_flag], dim=-1)


class Attention(nn.Module):
    """Multi-head attention with W_k folded into the query and W_v into the output projection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_proj = nn.Linear(width, NUM_HEADS * width)
        self.output_proj = nn.Linear(NUM_HEADS * width, width, bias=False)
        nn.init.zeros_(self.output_proj.weight)

    def forward(self, tokens: Tensor, memory: Tensor, mask: Tensor | None = None) -> Tensor:
        queries = self.query_proj(tokens).unflatten(2, (NUM_HEADS, -1)).transpose(1, 2)
        keys = memory[:, None].expand(-1, NUM_HEADS, -1, -1)
        mixed = F.scaled_dot_product_attention(queries, keys, keys, mask)
        return self.output_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """A pre-norm transformer layer. A decoder's also attends to a memory."""

    def __init__(self, width: int, is_decoder: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3 if is_decoder else 2))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width) if is_decoder else None
        self.mlp_in = nn.Linear(width, 2 * width)
        self.mlp_out = nn.Linear(2 * width, width, bias=False)
        nn.init.zeros_(self.mlp_out.weight)

    def forward(
        self, tokens: Tensor, past: Tensor | None, memory: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output tokens, and `past` with these tokens appended."""
        normed = self.norms[0](tokens)
        past = normed if past is None else torch.cat([past, normed], dim=1)
        tokens = tokens.add(self.self_attention(normed, past, mask), alpha=RESIDUAL_SCALE)
        if self.cross_attention:
            branch = self.cross_attention(self.norms[2](tokens), memory)
            tokens = tokens.add(branch, alpha=RESIDUAL_SCALE)
        branch = self.mlp_out(self.mlp_in(self.norms[1](tokens)).relu())
        return tokens.add(branch, alpha=RESIDUAL_SCALE), past


class Transformer(nn.Module):
    def __init__(self, settings: Settings, is_decoder: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            Layer(settings.width, is_decoder) for _ in range(settings.layers)
        )
        self.is_skipped = False  # true in stage 0

    def forward(
        self, tokens: Tensor, cache: Cache, memory: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """`tokens` also attend to those of earlier calls with the same `cache`."""
        if self.is_skipped:
            return tokens
        for index, layer in enumerate(self.layers):
            tokens, cache[index] = layer(tokens, cache.get(index), memory, mask)
        return tokens


class Message(NamedTuple):
    symbols: Tensor  # (B, L): all that the other agent receives. Symbol V is padding, or silence
    log_probs: Tensor  # (B, L, V), and padding too if a message may end early


class ListenerOutput(NamedTuple):
    """A node for the Guide, an action for the Tourist."""

    index: Tensor  # type: ignore[assignment]  # (B,)
    logits: Tensor  # (B, candidates)
    symbol_logits: Tensor  # (B, L, candidates): what each symbol added to the logits
    history_embedding: Tensor  # (B, D)


def build_parameter(*shape: int, std: float = 0.0) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape))


def embed_symbols(symbols: Tensor, tables: Tensor) -> Tensor:
    """Symbols (B, L) and a table per position (L, V + 1, D) -> (B, L, D)."""
    one_hot = torch.eye(tables.shape[1], dtype=tables.dtype, device=symbols.device)[symbols]
    return torch.einsum("blv,lvd->bld", one_hot, tables)


def select_rows(table: Tensor, count: int) -> Tensor:
    """Return the first `count` rows. The last repeats in an episode longer than in training."""
    if count <= len(table):
        return table[:count]
    return torch.cat([table, table[-1:].expand(count - len(table), -1)])


class Agent(nn.Module):
    """The parameters of one agent. The Tourist and the Guide share none."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.env_enc = Transformer(settings)
        self.view_proj = nn.Linear(FEATURE_DIM, width)
        self.action_proj = nn.Linear(FEATURE_DIM + GEOMETRY_DIM + 1, width)
        nn.init.orthogonal_(self.view_proj.weight)
        nn.init.orthogonal_(self.action_proj.weight)
        self.elevation = build_parameter(3, width)
        self.step = build_parameter(max(ROUTE_LENGTH, settings.turns), width)
        self.bearing = build_parameter(12, width, std=0.1)

        # Each position has its own tables. Departure, --books 1: so has each of a few consecutive
        # turns, so that a second message about the same thing says something new.
        slots = settings.books, settings.length
        table_shape = *slots, settings.vocab + 1, width
        self.dial_enc = Transformer(settings)
        self.encoder_embedding = build_parameter(2, *table_shape, std=0.1 / settings.symbol_gain)
        self.turn = build_parameter(settings.turns, width)
        self.recency = build_parameter(2 * settings.turns - 1)

        self.dial_dec = Transformer(settings, is_decoder=True)
        self.decoder_embedding = build_parameter(*table_shape, std=0.02)
        # Departure, --head-scale 1: the first messages depend on the conditioning.
        output_count = settings.vocab + int(settings.variable_length)
        std = settings.head_scale / width**0.5
        self.output_head = build_parameter(*slots, width, output_count, std=std)

    def encode_panoramas(self, views: Tensor) -> Tensor:
        """Eq. 3: (K, 36, features) -> (K, 36, D). A view has an elevation, but no compass."""
        tokens = self.view_proj(views) + self.elevation.repeat_interleave(12, dim=0)
        tokens = self.env_enc(tokens, {})
        # Every panorama's mean gets the same norm, so that no node wins Eq. 4 by its size.
        mean_square = tokens.mean(1, keepdim=True).square().mean(2, keepdim=True)
        return tokens * (mean_square + 1e-6).rsqrt()

    def encode_paths(self, actions: Tensor) -> Tensor:
        """Eq. 8: (..., steps, features) -> (..., steps, D)."""
        tokens = self.action_proj(actions) + select_rows(self.step, actions.shape[-2])
        encoded = self.env_enc(tokens.flatten(0, -3), {})
        return F.rms_norm(encoded, tokens.shape[-1:]).view_as(tokens)

    def sample_gumbel(self, *shape: int) -> Tensor:
        """argmax(logits + noise) is a sample of softmax(logits). Evaluation has no noise."""
        if not self.training:
            return self.output_head.new_zeros(shape)
        return -self.output_head.new_empty(shape).exponential_().log()

    def generate_message(
        self, conditioning: Tensor, memory: Tensor, dialog_mask: Tensor, codebook_index: int
    ) -> Message:
        """Eq. 12 and 17. `conditioning`, (B, L, D), is added to DialDec's input."""
        batch_size, length, _ = conditioning.shape
        pad_id = self.settings.vocab
        tables = self.decoder_embedding[codebook_index]
        head = self.output_head[codebook_index]
        noise = self.sample_gumbel(batch_size, length, head.shape[2])
        steps = [dialog_mask.new_full((batch_size,), pad_id, dtype=torch.long)]
        cache = Cache()
        outputs = []
        with torch.no_grad():
            for i in range(length):
                token = tables[i, steps[-1]] + conditioning[:, i]
                outputs.append(self.dial_dec(token[:, None], cache, memory))
                steps.append(torch.addmm(noise[:, i], outputs[-1][:, 0], head[i]).argmax(-1))
        sequence = torch.stack(steps, dim=1)
        if torch.is_grad_enabled():  # one teacher-forced pass gives the gradient more cheaply
            mask = nn.Transformer.generate_square_subsequent_mask(length, head.device, head.dtype)
            tokens = embed_symbols(sequence[:, :-1], tables) + conditioning
            outputs = [self.dial_dec(tokens, {}, memory, mask)]
        logits = torch.einsum("bld,ldv->blv", torch.cat(outputs, dim=1), head)
        symbols = sequence[:, 1:]
        before_eos = (symbols == pad_id).cumsum(1) == 0
        symbols = symbols.where(before_eos & dialog_mask[:, None], pad_id)
        return Message(symbols, logits.log_softmax(-1))


# ----------------------------------------------------------------------------------------- Rollout
class AgentState:
    """What the Tourist and the Guide have in common: an agent that reads a batch of dialogs."""

    def __init__(self, agent: Agent, house: House, batch_size: int) -> None:
        self.agent = agent
        self.settings = settings = agent.settings
        self.house = house
        self.codebook_index = 0
        self.cache = Cache()
        tables = settings.symbol_gain * agent.encoder_embedding
        self.tables = [list(speaker_tables) for speaker_tables in tables]
        self.turn_embeddings = list(agent.turn)
        self.history = tables.new_zeros(batch_size, 0, settings.width)  # (B, messages x L, D)
        self.messages: list[Tensor] = []
        # The newest is last, with a fixed weight of 1.
        self.recency_weights = F.pad(RESIDUAL_SCALE * agent.recency.flip(0), (0, 1), value=1)
        # Departure, --no-packing: an instruction's positions describe the moves 0 1 2 0 1 2.
        positions = torch.arange(settings.length, device=tables.device)
        self.move_by_position = positions % settings.packed_moves

    def append_message(self, speaker: int, symbols: Tensor) -> None:
        turn = min(len(self.messages) // 2, len(self.turn_embeddings) - 1)
        tokens = embed_symbols(symbols, self.tables[speaker][self.codebook_index])
        self.messages.append(tokens + self.turn_embeddings[turn])

    def encode_history(self, speaker: int, symbols: Tensor) -> Tensor:
        """Eq. 1 and 13: append a message, and return its tokens in DialEnc(history)."""
        self.append_message(speaker, symbols)
        length = self.settings.length
        if self.settings.causal_history:  # departure: each message is encoded only once
            new_tokens = torch.cat(self.messages[self.history.shape[1] // length :], dim=1)
            mask = new_tokens.new_zeros(new_tokens.shape[1], len(self.messages) * length)
            mask[:-length, -length:].fill_(-math.inf)
            encoded = self.agent.dial_enc(new_tokens, self.cache, mask=mask)
            self.history = torch.cat([self.history, encoded], dim=1)
        else:
            self.history = self.agent.dial_enc(torch.cat(self.messages, dim=1), {})
        return self.history[:, -length:]

    def get_recency_weights(self) -> Tensor:
        """Return each message's weight in the pooled history, oldest first."""
        count = len(self.messages)
        if self.settings.recency and self.settings.newest_first:  # departure: 0, ..., 0, 1 at first
            return F.pad(self.recency_weights, (count, 0))[-count:]
        # Departure, --no-recency: softmax(-70 |w| age), which starts as the plain mean.
        slope = 70 * (self.agent.recency[0] + 1e-9).abs()  # abs has no gradient at exactly 0
        if not self.settings.recency:
            slope = 0 * slope
        return (slope * torch.arange(count, device=slope.device)).softmax(0)

    def score_candidates(
        self, speaker: int, message: Tensor, weights: Tensor, candidates: Tensor, mask: Tensor
    ) -> ListenerOutput:
        """Eq. 4 and 14: softmax(candidate . pooled history), for candidates (1 or B, n, D).

        The history ends in the tokens `message`, which are pooled by `weights`, (1 or B, L).
        """
        recency = self.get_recency_weights()
        earlier = self.history.unflatten(1, (-1, self.settings.length)).mean(2)[:, :-1]
        history_embedding = recency @ torch.cat([earlier, weights[:, None] @ message], dim=1)
        logits = (history_embedding[:, None] @ candidates.mT)[:, 0]
        scale = recency[-1] * weights[..., None]
        symbol_logits = scale * (message @ candidates.mT)
        if self.settings.bayes:  # departure: each becomes log p(symbol | candidate), and they add
            tables = self.tables[speaker][self.codebook_index]
            alternatives = torch.einsum("bnd,lvd->bnlv", candidates, tables)
            normalisers = (scale[:, None] * alternatives).logsumexp(-1).mT
            logits = logits - normalisers.sum(1)
            symbol_logits = symbol_logits - normalisers
        logits = logits.where(mask, -math.inf)
        index = (logits + self.agent.sample_gumbel(*logits.shape)).argmax(-1)
        return ListenerOutput(index, logits, symbol_logits.detach(), history_embedding)


class Tourist(AgentState):
    """Sections 4.3 and 4.4. All nodes are encoded, and an episode reads only its own."""

    def __init__(
        self, agent: Agent, house: House, action_features: Tensor, batch_size: int
    ) -> None:
        super().__init__(agent, house, batch_size)
        self.action_features = action_features
        self.candidates = agent.encode_paths(action_features[:, :, None])[:, :, 0]  # (K, M, D)
        self.action_history: list[Tensor] = []  # H_act
        self.instruction: Tensor | None = None  # the latest that it received, (B, L, D)
        self.moves_since_instruction = house.next_node.new_zeros(batch_size)

    @cached_property
    def panoramas(self) -> Tensor:
        return self.agent.encode_panoramas(self.house.views[TOURIST])

    def generate_message(self, node: Tensor, heading: Tensor, dialog_mask: Tensor) -> Message:
        view_index = torch.arange(VIEW_COUNT, device=node.device)
        bearing = (view_index - (heading / VIEW_ANGLE).round().long()[:, None]) % 12
        panorama = self.panoramas.index_select(0, node) + F.embedding(bearing, self.agent.bearing)
        segments = [self.history, panorama]
        if self.action_history:
            segments.append(self.agent.encode_paths(torch.stack(self.action_history, dim=1)))
            segments.append(self.decision)
        memory = torch.cat(segments, dim=1)  # Eq. 16
        conditioning = panorama.mean(1, keepdim=True).expand(-1, self.settings.length, -1)
        message = self.agent.generate_message(
            conditioning, memory, dialog_mask, self.codebook_index
        )
        self.append_message(TOURIST, message.symbols)
        return message

    def receive_message(self, symbols: Tensor, dialog_mask: Tensor) -> None:
        tokens = self.encode_history(GUIDE, symbols)
        if self.instruction is not None:
            tokens = tokens.where(dialog_mask[:, None, None], self.instruction)
        self.instruction = tokens
        self.moves_since_instruction = self.moves_since_instruction.masked_fill(dialog_mask, 0)

    def select_action(self, node: Tensor) -> ListenerOutput:
        """Eq. 14, from the symbols for this move. With none left, it stops."""
        mask = self.house.action_mask[node]
        if self.instruction is None:  # no dialog: a random walk
            probs = F.pad(mask[:, 1:].float(), (1, 0), value=self.settings.idling)
            empty = probs[:, :0]
            return ListenerOutput(probs.multinomial(1)[:, 0], probs.log(), empty, empty)
        move_index = self.moves_since_instruction[:, None]
        if not self.settings.packing:
            move_index = torch.zeros_like(move_index)
        is_due = self.move_by_position == move_index
        weights = is_due / is_due.sum(1, keepdim=True).clamp(min=1)
        candidates = self.candidates.index_select(0, node)
        action = self.score_candidates(GUIDE, self.instruction, weights, candidates, mask)
        has_symbols = is_due.any(1)
        return action._replace(
            index=action.index.where(has_symbols, STOP_ACTION),
            logits=action.logits.where(has_symbols[:, None] | ~mask, 0),
        )

    @torch.no_grad()
    def is_uncertain(self, node: Tensor) -> Tensor:
        best, second = self.select_action(node).logits.softmax(-1).topk(2).values.T
        return best - second <= self.settings.rho

    def act(self, node: Tensor) -> ListenerOutput:
        action = self.select_action(node)
        candidates = self.candidates.index_select(0, node)
        self.decision = action.logits.softmax(-1)[:, None] @ candidates  # Eq. 15
        self.action_history.append(self.action_features[node, action.index])
        self.moves_since_instruction = self.moves_since_instruction + 1
        return action


class Guide(AgentState):
    """Sections 4.1 and 4.2. Episodes are split evenly among the rows of `optimal_action`."""

    def __init__(
        self,
        agent: Agent,
        house: House,
        action_features: Tensor,
        optimal_action: Tensor,
        batch_size: int,
    ) -> None:
        super().__init__(agent, house, batch_size)
        self.panoramas = agent.encode_panoramas(house.views[GUIDE])  # Eq. 3
        self.pooled_panoramas = self.panoramas.mean(1)[None]
        self.node_mask = house.action_mask[:, STOP_ACTION]
        uniform = F.normalize(self.node_mask.to(self.panoramas.dtype), p=1, dim=0)
        self.uniform_belief = uniform.expand(batch_size, -1)
        self.belief = self.uniform_belief
        self.instruction_belief = self.uniform_belief  # what the latest instruction assumed

        self.nodes = torch.arange(len(self.panoramas), device=uniform.device)
        self.next_node_on_path = house.next_node[self.nodes, optimal_action]  # (goals, K)
        steps = [self.nodes.expand_as(optimal_action)]
        for _ in range(ROUTE_LENGTH - 1):
            steps.append(self.next_node_on_path.gather(1, steps[-1]))
        route_nodes = torch.stack(steps, dim=2)
        actions = optimal_action.gather(1, route_nodes.flatten(1)).view_as(route_nodes)
        self.routes = agent.encode_paths(action_features[route_nodes, actions]).flatten(2)  # Eq. 8

    def predict_location(self, symbols: Tensor, dialog_mask: Tensor) -> ListenerOutput:
        """Eq. 4. Its result times the prior is the new belief."""
        message = self.encode_history(TOURIST, symbols)
        weights = self.belief.new_full((1, self.settings.length), 1 / self.settings.length)
        location = self.score_candidates(
            TOURIST, message, weights, self.pooled_panoramas, self.node_mask
        )
        # Departure, --evidence 1: with different views a listener is overconfident in a new house.
        evidence = self.settings.evidence * location.logits.detach()
        evidence = evidence.where(dialog_mask[:, None] & self.node_mask, 0)
        self.belief = (evidence + self.belief.log()).softmax(1)
        return location

    def generate_message(self, dialog_mask: Tensor) -> Message:
        batch_size, node_count = self.belief.shape
        belief = self.belief
        if self.settings.best_guess:  # departure: a blend of routes starts at no node
            belief = (belief.argmax(-1, keepdim=True) == self.nodes).to(belief.dtype)
        self.instruction_belief = belief
        panorama = (belief @ self.panoramas.flatten(1)).view(batch_size, VIEW_COUNT, -1)  # Eq. 5
        route = belief.reshape(len(self.routes), -1, node_count) @ self.routes  # Eq. 9
        route = route.view(batch_size, ROUTE_LENGTH, -1)
        memory = torch.cat([self.history, panorama, route], dim=1)  # Eq. 10 and 11
        conditioning = route.index_select(1, self.move_by_position)
        message = self.agent.generate_message(
            conditioning, memory, dialog_mask, self.codebook_index
        )
        self.append_message(GUIDE, message.symbols)
        return message

    def predict_belief(self) -> Tensor:
        """Return the next turn's prior. Departure, --no-belief-filter: it is not uniform."""
        if not self.settings.belief_filter:
            return self.uniform_belief
        # An instruction fits a node as far as it assumed that node. Otherwise any action is taken.
        followed = FOLLOW_PROBABILITY * self.belief * self.instruction_belief
        repeats = len(followed) // len(self.next_node_on_path)
        next_node = self.next_node_on_path.repeat_interleave(repeats, dim=0)
        mask = self.house.action_mask
        action_probs = mask / mask.sum(1, keepdim=True).clamp(min=1)
        flow = ((self.belief - followed).T[:, None] * action_probs[:, :, None]).flatten(0, 1)
        strayed = torch.zeros_like(flow[: len(mask)])
        strayed = strayed.index_add(0, self.house.next_node.flatten(), flow)
        prior = strayed.T.scatter_add(1, next_node, followed)
        if self.settings.best_guess:  # an instruction to stop fits every node
            stops = (self.instruction_belief * (next_node == self.nodes)).sum(1, keepdim=True)
            prior = prior.lerp(self.belief, FOLLOW_PROBABILITY * stops)
        return F.normalize(prior + BELIEF_EPSILON * self.node_mask, p=1)


class GameConfig(NamedTuple):
    """The fields of emnav.GameConfig that evaluation sets, and then those of our stages."""

    turn_count: int
    start: str
    dialog: str = "always"
    moving: bool = True
    speakers: tuple[int, ...] = (TOURIST, GUIDE)
    teacher_forcing: bool = False
    first_codebook: int = 0
    skip_transformers: bool = False


@dataclass
class RolloutStep:
    node: Tensor
    optimal_action: Tensor
    dialog_mask: Tensor
    tourist_message: Message | None = None
    location: ListenerOutput | None = None
    guide_message: Message | None = None
    action: ListenerOutput | None = None


class Rollout(NamedTuple):
    steps: list[RolloutStep]
    nodes: Tensor  # (B, turns + 1)
    headings: Tensor  # (B, turns + 1)
    beliefs: Tensor  # (B, turns, K)


def should_talk(dialog: str, turn: int, tourist: Tourist, node: Tensor) -> bool | Tensor:
    if dialog == "soft":
        return tourist.is_uncertain(node)
    if dialog == "beginning":
        return turn == 0
    return dialog != "never" and turn % INSTRUCTION_SPANS[dialog] == 0


def play(
    agents: Agents, house: House, batch: EpisodeBatch, config: GameConfig, channel: Channel
) -> Rollout:
    """Algorithm 1, with codebooks and the belief filter. Only `channel` joins the agents."""
    settings = agents.settings
    node, heading, goals = batch
    batch_size = len(node)
    goal = goals.repeat_interleave(batch_size // len(goals))
    optimal_action = house.optimal_action[goals]
    if not config.moving:
        optimal_action = torch.full_like(optimal_action[:1], STOP_ACTION)
    features = get_action_features(house, settings.edge_geometry)
    tourist = Tourist(agents.tourist, house, features[TOURIST], batch_size)
    guide = Guide(agents.guide, house, features[GUIDE], optimal_action, batch_size)

    steps = []
    nodes = [node]
    headings = [heading]
    beliefs = []
    for turn in range(config.turn_count):
        codebook_index = (config.first_codebook + turn) % settings.books
        tourist.codebook_index = guide.codebook_index = codebook_index
        talks = should_talk(config.dialog, turn, tourist, node)
        speakers = () if talks is False else config.speakers
        dialog_mask = torch.ones_like(node, dtype=torch.bool) & talks
        step = RolloutStep(node, house.optimal_action[goal, node], dialog_mask)
        if TOURIST in speakers:
            step.tourist_message = tourist.generate_message(node, heading, dialog_mask)
            symbols = channel(TOURIST, step.tourist_message.symbols, settings.vocab)
            step.location = guide.predict_location(symbols, dialog_mask)
        if config.start == "tracked" or (config.start == "known" and turn == 0):
            guide.belief = (guide.nodes == node[:, None]).to(guide.belief.dtype)
        if GUIDE in speakers:
            step.guide_message = guide.generate_message(dialog_mask)
            symbols = channel(GUIDE, step.guide_message.symbols, settings.vocab)
            tourist.receive_message(symbols, dialog_mask)
        if config.moving:
            step.action = tourist.act(node)
            action = step.optimal_action if config.teacher_forcing else step.action.index
            heading = heading.where(action == STOP_ACTION, house.next_heading[node, action])
            node = house.next_node[node, action]
        steps.append(step)
        nodes.append(node)
        headings.append(heading)
        beliefs.append(guide.belief)
        guide.belief = guide.instruction_belief = guide.predict_belief()
    return Rollout(steps, *(torch.stack(values, dim=1) for values in (nodes, headings, beliefs)))


# ------------------------------------------------------------------------------------------ Losses
def stack_field(steps: Sequence[RolloutStep], name: str) -> Any:
    """Return one field of the steps, with each of its tensors stacked as (turns, B, ...)."""
    return torch.utils.data.default_collate([getattr(step, name) for step in steps])


def gather_log_probs(log_probs: Tensor, index: Tensor) -> Tensor:
    return log_probs.gather(-1, index[..., None])[..., 0]


def compute_reinforce_loss(log_probs: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
    """-sum_t (R_t - b_t) log pi_t, for (turns, B, ...). b is the other episodes' mean reward."""
    other_count = (mask.sum(1, keepdim=True) - 1).clamp(min=1)
    baselines = ((rewards * mask).sum(1, keepdim=True) - rewards) / other_count
    return -((rewards - baselines) * mask * log_probs).sum(0).mean()


class ListenerLoss(NamedTuple):
    loss: Tensor
    reward: Tensor  # (turns, B, 1): of the whole message
    credit: Tensor  # (turns, B, L): of each symbol


def compute_listener_loss(
    output: ListenerOutput, target: Tensor, mask: Tensor, settings: Settings
) -> ListenerLoss:
    log_probs = output.logits.log_softmax(-1)
    likelihood = gather_log_probs(log_probs, target)
    if settings.listener == "sign":
        reward = 2.0 * (output.index == target) - 1
        loss = compute_reinforce_loss(gather_log_probs(log_probs, output.index), reward, mask)
    else:  # departure, --listener sign: a reward of -1 says little among a hundred nodes
        reward = likelihood.detach()
        loss = -(likelihood * mask).sum(0).mean()
    # Departure, --credit message: a symbol earns the log-likelihood that is lost without it. That
    # has low variance, but is biased: it omits a symbol's effect through later symbols and turns.
    ablated = (output.logits.detach()[:, :, None] - output.symbol_logits).log_softmax(-1)
    ablated = gather_log_probs(ablated, target[..., None].expand(ablated.shape[:3]))
    credit = likelihood.detach()[..., None] - ablated
    return ListenerLoss(loss, (reward * mask)[..., None], credit * mask[..., None])


def compute_speaker_loss(
    message: Message, reward: Tensor, credit: Tensor, dialog_mask: Tensor, settings: Settings
) -> Tensor:
    """REINFORCE for which symbols were sent, and for how many if the length is variable."""
    symbol_mask = message.symbols < settings.vocab
    if settings.variable_length:
        reward = reward - settings.length_penalty * symbol_mask.sum(-1, keepdim=True)
    log_probs = message.log_probs[..., : settings.vocab].log_softmax(-1)
    log_probs = gather_log_probs(log_probs, message.symbols * symbol_mask)
    symbol_reward = credit if settings.credit == "symbol" else reward
    loss = compute_reinforce_loss(log_probs, symbol_reward, symbol_mask)
    if settings.variable_length:
        continue_log_probs = message.log_probs[..., :-1].logsumexp(-1)
        log_probs = continue_log_probs.where(symbol_mask, message.log_probs[..., -1])
        is_reached = F.pad(symbol_mask[..., :-1], (1, 0), value=True)
        length_log_prob = (log_probs * is_reached).mean(-1)
        loss = loss + compute_reinforce_loss(length_log_prob, reward[..., 0], dialog_mask)
    return loss.detach() if settings.frozen_speakers else loss


def sum_accuracy(steps: Sequence[RolloutStep], output_name: str, target_name: str) -> Tensor:
    """Return a listener's percentage of correct choices, summed over the steps."""
    is_correct = stack_field(steps, output_name).index == stack_field(steps, target_name)
    return 100 * is_correct.float().mean(1).sum()


def compute_dialog_loss(rollout: Rollout, config: GameConfig, settings: Settings) -> dict:
    """Eq. 18 to 20. Returns "loss" and the other columns of log.csv."""
    steps = rollout.steps
    dialogs = [step for step in steps if step.tourist_message or step.guide_message]
    dialog_mask = stack_field(dialogs, "dialog_mask")
    zeros = rollout.headings.new_zeros(*dialog_mask.shape, 1)
    r_loc = next_r_loc = r_move = location_credit = move_credit = zeros
    log = {}

    def sum_by_dialog(rewards: Tensor, steps: Sequence[RolloutStep], ahead: int = 0) -> Tensor:
        """For each dialog t, sum the rewards of the steps from dialog t + ahead to the next."""
        step_dialog_count = stack_field(steps, "dialog_mask").cumsum(0)
        belongs = dialog_mask.cumsum(0)[:, None] + ahead == step_dialog_count
        return torch.einsum("tub,ubl->tbl", belongs.to(rewards.dtype), rewards)

    if TOURIST in config.speakers and config.start != "tracked":
        log["location_loss"], r_loc, location_credit = compute_listener_loss(
            stack_field(dialogs, "location"), stack_field(dialogs, "node"), dialog_mask, settings
        )
        log["location_reward"] = r_loc.mean(1).sum()
        log["location_accuracy"] = sum_accuracy(dialogs, "location", "node")
        next_r_loc = sum_by_dialog(r_loc, dialogs, ahead=1)
    if config.moving:
        target = stack_field(steps, "optimal_action")
        log["move_loss"], rewards, credits = compute_listener_loss(
            stack_field(steps, "action"), target, torch.ones_like(target), settings
        )
        log["move_reward"] = rewards.mean(1).sum()
        log["move_accuracy"] = sum_accuracy(steps, "action", "optimal_action")
        r_move = sum_by_dialog(rewards, steps)
        move_credit = sum_by_dialog(credits, steps)
    for speaker, name, reward, credit in [
        (TOURIST, "tourist", r_loc + r_move, location_credit),
        (GUIDE, "guide", r_move + next_r_loc, move_credit),
    ]:
        if speaker in config.speakers:
            message = stack_field(dialogs, f"{name}_message")
            loss = compute_speaker_loss(message, reward, credit, dialog_mask, settings)
            log[f"{name}_loss"] = loss
            entropy = torch.special.entr(message.log_probs.detach().exp()).sum(-1)
            log[f"{name}_entropy"] = config.turn_count * entropy.mean()
    total = sum(value for name, value in log.items() if name.endswith("_loss"))
    return {name: value / config.turn_count for name, value in ({"loss": total} | log).items()}


# --------------------------------------------------------------------------------- Model interface
class Agents(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.tourist = Agent(settings)
        self.guide = Agent(settings)

    def skip_transformers(self, is_skipped: bool) -> None:
        for agent in (self.tourist, self.guide):
            for transformer in (agent.env_enc, agent.dial_enc, agent.dial_dec):
                transformer.is_skipped = is_skipped

    def rollout(self, house: House, batch: EpisodeBatch, config: Any, channel: Channel) -> Rollout:
        """`config` is one of our stages', or emnav's in evaluation."""
        if not isinstance(config, GameConfig):
            config = GameConfig(*config[:5])
        self.skip_transformers(config.skip_transformers)
        try:
            return play(self, house, batch, config, channel)
        finally:
            self.skip_transformers(False)

    def compute_loss(self, rollout: Rollout, config: GameConfig) -> dict[str, Tensor]:
        return compute_dialog_loss(rollout, config, self.settings)

    def encode_panoramas(self, house: House) -> Tensor:
        """Return the Tourist's pooled panoramas, (K, D)."""
        return self.tourist.encode_panoramas(house.views[TOURIST]).mean(1)

    def encode_actions(self, house: House) -> Tensor:
        """Return the Guide's encoding of each action, (K, M, D)."""
        features = get_action_features(house, self.settings.edge_geometry)
        return self.guide.encode_paths(features[GUIDE, :, :, None])[:, :, 0]


class Stage(NamedTuple):
    """The fields of emnav.Stage."""

    name: str
    configs: list[GameConfig]  # one per update
    hops: tuple[int, int]
    batch_size: int
    learning_rate: float
    goal_count: int = 5
    decay_fraction: float = 1
    lr_multipliers: dict[str, float] = {}


def get_stages(settings: Settings) -> list[Stage]:
    """Section 4.5. Two turns are the fewest in which each agent's message can earn its reward."""
    is_packed = settings.packed_moves > 1
    localisation = GameConfig(2, "unknown", moving=False)
    movement = GameConfig(2, "tracked")
    # After a wrong move the rest of a packed instruction is noise, hence teacher forcing.
    if is_packed:
        movement = GameConfig(settings.packed_moves, "tracked", "beginning", teacher_forcing=True)
    navigation = GameConfig(
        settings.turns, settings.start, settings.dialog, teacher_forcing=is_packed
    )
    hops = (4, 6) if settings.dataset == "r2r" else (1, 20)
    movement_hops = (0, 10) if settings.any_distance else hops  # departure: stopping is practised

    def rotate_codebooks(config: GameConfig, update_count: int) -> list[GameConfig]:
        return [config._replace(first_codebook=i % settings.books) for i in range(update_count)]

    linear_stages = []
    stages = []
    batch_size = settings.pretraining_batch
    for name, config, stage_hops, update_count, speaker, linear_turns in [
        ("localisation", localisation, (0, 20), settings.localisation_updates, TOURIST, 1),
        (
            "movement",
            movement,
            movement_hops,
            settings.movement_updates,
            GUIDE,
            settings.packed_moves,
        ),
    ]:
        if not update_count:
            continue
        configs = rotate_codebooks(config, update_count)
        stages.append(Stage(name, configs, stage_hops, batch_size, settings.pretraining_rate))
        # Departure, --linear-updates 0: one message and no transformers cost far less.
        config = config._replace(
            turn_count=linear_turns, speakers=(speaker,), skip_transformers=True
        )
        configs = rotate_codebooks(config, settings.linear_updates)
        linear_stages.append(
            Stage(f"linear {name}", configs, stage_hops, batch_size, settings.linear_rate)
        )
    configs = rotate_codebooks(navigation, settings.navigation_updates)
    stages.append(
        Stage("navigation", configs, hops, settings.navigation_batch, settings.navigation_rate)
    )
    return [
        stage for stage in linear_stages + stages if stage.configs and settings.dialog != "never"
    ]
