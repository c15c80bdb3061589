"""A Tourist and a Guide learn to talk in discrete symbols in order to cross Matterport3D houses.

Implements "Emergent Language-Based Dialog for Collaborative Multi-Agent Navigation" (anonymous),
with its equation numbers. The Tourist sees its surroundings but not the goal. The Guide holds the
map and the goal but cannot see the Tourist. Both learn to speak by REINFORCE.

    pip install torch numpy networkx tqdm
    python emnav.py                              # generated houses: trains, then shows scores
    python emnav.py train --data DIR --out RUN   # real houses; train --help lists every setting
    python emnav.py eval RUN --start unknown --channel scrambled

The method comes first: settings, networks, rollout (Algorithm 1), losses (Eq. 18 to 20), training.
Then come data, generated houses, evaluation, run directories and the command line.

Shapes: B episodes, K nodes, M actions per node, L symbols, V vocabulary size, D model width.
"""

import csv
import json
import linecache
import os
import re
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace, RawTextHelpFormatter
from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from io import StringIO
from itertools import chain, combinations, count
from math import ceil, dist, gcd, inf, isfinite, tau
from pathlib import Path
from random import Random
from time import monotonic
from tokenize import COMMENT, NL, generate_tokens
from typing import Any, NamedTuple

import filelock  # installed with torch
import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Adam
from torch.utils._pytree import tree_map, tree_map_only
from tqdm import tqdm


# ---------------------------------------------------------------------------------------- Settings
class Strategy(NamedTuple):
    """When the agents talk (Table 4)."""

    span: int  # the number of moves that one instruction has to cover
    should_talk: Callable  # (turn index, is_uncertain) -> a bool, or a (B,) mask


STRATEGIES = {
    "always": Strategy(1, lambda turn, _: True),
    "half": Strategy(2, lambda turn, _: turn % 2 == 0),
    "fifth": Strategy(5, lambda turn, _: turn % 5 == 0),
    "soft": Strategy(6, lambda turn, is_uncertain: turn == 0 or is_uncertain()),
    "beginning": Strategy(6, lambda turn, _: turn == 0),
    "never": Strategy(1, lambda turn, _: False),
}
PRESETS = {
    "smoke": {
        "localisation_updates": 3,
        "movement_updates": 3,
        "navigation_updates": 1,
        "generated_houses": 3,
        "pretraining_batch": 20,
        "navigation_batch": 10,
    },
    "quick": {},
    "full": {
        "layers": 3,
        "pretraining_batch": 50,
        "navigation_rate": 1e-3,
        "lr_multipliers": False,
        "localisation_updates": 4000,
        "movement_updates": 4000,
        "navigation_updates": 400,
    },
}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run. Each field is a flag, and its comment is the flag's help."""

    recipe: str = "paper"  # or improved, which has other flags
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

    layers: int = 1  # layers in each transformer
    width: int = 64  # size of a token; an even number
    localisation_updates: int = 200  # stage 1, Eq. 18
    movement_updates: int = 200  # stage 2, Eq. 19
    navigation_updates: int = 6  # stage 3, Eq. 20
    pretraining_batch: int = 100  # episodes per update in stages 1 and 2
    navigation_batch: int = 50  # episodes per update in stage 3
    pretraining_rate: float = 1e-3  # peak learning rate in stages 1 and 2
    navigation_rate: float = 1e-4  # peak learning rate in stage 3

    # Additions to the paper. Each is named again where it acts.
    listener: str = "likelihood"  # listeners learn by cross-entropy, or with sign by REINFORCE
    lr_multipliers: bool = True  # scale the learning rate by parameter group
    cosine_scores: bool = True  # Eq. 4 and 14 are scaled cosines
    zero_init: bool = True  # residual branches and queries start at zero
    slot_embeddings: bool = True  # DialEnc has a symbol table per age and position
    position_heads: bool = True  # DialDec has an output layer per position
    head_scale: float = 4.0  # initial gain of DialDec's output layer
    segment_bias: bool = True  # DialDec has an attention bias per memory segment
    short_pretraining: bool = True  # stages 1 and 2 have one message per episode
    any_distance: bool = True  # stage 2 may start at or near the goal
    teacher_forcing: bool = True  # stage 2 keeps the Tourist on the route
    gradient_stride: int = 3  # stage 3 backpropagates every nth turn

    @property
    def start(self) -> str:
        """Sections 5.2 and 5.3: the Guide is told the start node on R2R, and not on CVDN."""
        return "known" if self.dataset == "r2r" else "unknown"

    def get_derived_defaults(self) -> dict:
        """Return the defaults that follow from the task and the preset."""
        defaults = {}
        if self.variable_length:
            defaults["length"] = 20
        if self.dataset == "cvdn":
            defaults["turns"] = 20
        if self.length < 12 or self.vocab < 26 or self.dialog != "always" or self.views != "same":
            defaults.update(localisation_updates=300, movement_updates=400)
        return defaults | PRESETS[self.preset]  # type: ignore[operator]


# ---------------------------------------------------------------------------------------- Networks
TOURIST, GUIDE = 0, 1
VIEW_COUNT = 36  # L^m: 12 headings, clockwise from +y, at each of 3 elevations
VIEW_ANGLE = tau / 12
FEATURE_DIM = 64  # of a view, after whitening
ROUTE_LENGTH = 6  # L^p: the number of steps that the Guide plans
NUM_HEADS = 2
STOP_ACTION = 0  # a node's actions are: stop, one per neighbour, then padding


class House(NamedTuple):
    """A navigation graph as tensors. Zero-padding adds nodes and actions that are never used."""

    views: Tensor  # (2 agents, K, 36, FEATURE_DIM): Eq. 2, ResNet(o), is read from a file
    action_features: Tensor  # (2 agents, K, M, FEATURE_DIM + 1): Eq. 6, ResNet(a), and a stop flag
    edge_vector: Tensor  # (K, M, 3): each action's displacement in metres
    next_node: Tensor  # (K, M)
    next_heading: Tensor  # (K, M)
    action_mask: Tensor  # (K, M): false for padding
    optimal_action: Tensor  # (K goals, K): the first action of the shortest route
    hop_count: Tensor  # (K goals, K): the length of that route, or -1 if there is none


Projection = partial(nn.Linear, bias=False)


def build_embedding(row_count: int, width: int, std: float) -> nn.Embedding:
    return nn.Embedding.from_pretrained(std * torch.randn(row_count, width), freeze=False)


def build_encoder(settings: Settings) -> nn.Module:
    """Return an encoder. Any module that maps (batch, tokens, D) to the same shape drops in."""
    width = settings.width
    check_input(width % NUM_HEADS == 0, "--width must be even")
    layer = nn.TransformerEncoderLayer(
        width, NUM_HEADS, 2 * width, dropout=0, batch_first=True, norm_first=True
    )
    if settings.zero_init:  # addition: the encoder starts as the identity
        for parameter in layer.self_attn.out_proj.weight, *layer.linear2.parameters():
            nn.init.zeros_(parameter)
    return nn.TransformerEncoder(layer, settings.layers, enable_nested_tensor=False)


class EnvEnc(nn.Module):
    """Encodes frozen image features."""

    def __init__(self, settings: Settings):
        super().__init__()
        width = settings.width
        self.view_proj = Projection(FEATURE_DIM, width)
        self.action_proj = Projection(FEATURE_DIM + 1, width)
        nn.init.orthogonal_(self.view_proj.weight)
        nn.init.orthogonal_(self.action_proj.weight)
        self.step_embedding = build_embedding(ROUTE_LENGTH, width, std=1)
        self.encoder = build_encoder(settings)
        self.norm = nn.LayerNorm(width)

    def encode_panoramas(self, views: Tensor) -> Tensor:
        """Eq. 3: e_o = EnvEnc(views). (K, 36, features) -> (K, 36, D)."""
        return self.norm(self.encoder(self.view_proj(views)))

    def encode_paths(self, actions: Tensor) -> Tensor:
        """Eq. 8: e_p = EnvEnc(actions). (..., steps, features) -> (..., steps, D)."""
        step = torch.arange(actions.shape[-2], device=actions.device).clamp_max(ROUTE_LENGTH - 1)
        tokens = self.action_proj(actions) + self.step_embedding(step)
        return self.norm(self.encoder(tokens.flatten(0, -3))).view_as(tokens)

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Encode each action as a path of one step. (K, M, features) -> (K, M, D)."""
        return self.encode_paths(actions.unsqueeze(2)).squeeze(2)


class DialEnc(nn.Module):
    """Encodes the dialog history. A symbol's slot is its message's age, speaker and position."""

    def __init__(self, settings: Settings):
        super().__init__()
        self.max_age = STRATEGIES[settings.dialog].span  # in turns; older messages share it
        slot_count = (self.max_age + 1) * 2 * settings.length
        self.slots = nn.Buffer(torch.arange(slot_count).view(-1, 2, settings.length))
        # Addition, --no-slot-embeddings: each slot has its own symbol table, padding included.
        table_size = settings.vocab + 1
        self.slot_stride = table_size if settings.slot_embeddings else 0
        self.symbol_embedding = build_embedding(slot_count * table_size, settings.width, std=0.005)
        self.position_embedding = build_embedding(slot_count, settings.width, std=0)
        self.encoder = build_encoder(settings)

    def forward(self, dialog: dict, turn: int) -> Tensor:
        """Eq. 1 and 13: e_H = DialEnc(H). {(turn, speaker): (B, L)} -> (B, messages x L, D)."""
        symbols = torch.hstack([*dialog.values()])
        slot = torch.cat(
            [self.slots[min(turn - sent, self.max_age), speaker] for sent, speaker in dialog]
        )
        tokens = self.symbol_embedding(slot * self.slot_stride + symbols)
        return self.encoder(tokens + self.position_embedding(slot))


class Attention(nn.Module):
    """Multi-head attention with W_k folded into the query and W_v into the output projection.

    The memory is then its own keys and values, so a long dialog is never projected.
    """

    def __init__(self, width: int):
        super().__init__()
        self.query_proj = Projection(width, NUM_HEADS * width)
        self.output_proj = Projection(NUM_HEADS * width, width)
        nn.init.orthogonal_(self.output_proj.weight, gain=2)

    def forward(self, tokens: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        """Tokens (B, n, D), memory (B, m, D) and bias ([n x heads,] m) -> (B, n, D)."""
        batch_size, token_count, width = tokens.shape
        queries = self.query_proj(tokens).view(batch_size, -1, width)  # (B, n x heads, D)
        weights = bias.baddbmm(queries, memory.mT, alpha=width**-0.5).softmax(-1)
        return self.output_proj(weights.bmm(memory).view(batch_size, token_count, -1))


class DecoderLayer(nn.Module):
    """A pre-norm transformer decoder layer with a cache, which torch's lacks."""

    def __init__(self, settings: Settings):
        super().__init__()
        width = settings.width
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width)
        self.mlp_in = nn.Linear(width, 2 * width)
        self.mlp_out = Projection(2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        if settings.zero_init:  # addition: the layer starts as a linear map of the mean memory
            for proj in (
                self.self_attention.output_proj,
                self.cross_attention.query_proj,
                self.mlp_out,
            ):
                nn.init.zeros_(proj.weight)

    def forward(
        self, tokens: Tensor, cache: list, mask: Tensor, memory: Tensor, bias: Tensor
    ) -> Tensor:
        """`cache` holds this layer's earlier tokens, and gains these."""
        cache.append(self.norms[0](tokens))
        tokens = tokens + self.self_attention(cache[-1], torch.cat(cache, 1), mask)
        tokens = tokens + self.cross_attention(self.norms[1](tokens), memory, bias)
        return tokens + self.mlp_out(self.mlp_in(self.norms[2](tokens)).relu())


def sample_categorical(logits: Tensor) -> Tensor:
    """Sample the last dimension by the Gumbel-max trick, with no host synchronisation."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


class Message(NamedTuple):
    symbols: Tensor  # (B, L): all that the other agent receives. Symbol V is padding, or silence
    log_prob: Tensor  # (B,): log pi(U | S)
    entropy: Tensor  # (B,): the mean over positions


# Addition, --no-segment-bias: the initial attention logit of each segment of DialDec's memory,
# whatever its token count. The last three are new in stage 3, and start nearly unread.
SEGMENT_BIAS = {"panorama": 0.0, "route": 0.0, "history": -4.0, "path": -3.0, "decision": -3.0}


class DialDec(nn.Module):
    """Generates a message, one symbol at a time."""

    def __init__(self, settings: Settings):
        super().__init__()
        self.settings = settings
        width = settings.width
        length = settings.length
        self.symbol_embedding = build_embedding(settings.vocab + 1, width, std=0.02)
        self.position_embedding = build_embedding(length, width, std=0.05)
        self.layers = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.causal_mask = nn.Buffer(mask.repeat_interleave(NUM_HEADS, 0), persistent=False)
        self.segment_bias = nn.ParameterDict(tree_map(torch.tensor, SEGMENT_BIAS))
        # Additions, --no-position-heads and --head-scale 1: the first messages depend on the
        # input, and differently at each position, so that a listener has something to learn.
        output_count = settings.vocab + settings.variable_length  # padding may end a message
        head = torch.randn(length if settings.position_heads else 1, width, output_count)
        self.output_head = nn.Parameter(settings.head_scale * head / width**0.5)

    def forward(self, segments: dict, dialog_mask: Tensor) -> Message:
        """Eq. 12 and 17: U = DialDec(e), where e joins the segments, each (B, tokens, D)."""
        pad_id = self.settings.vocab
        length = self.settings.length
        head = self.output_head.expand(length, -1, -1)
        memory = torch.cat([*segments.values()], 1)
        bias = torch.cat(
            [
                self.segment_bias[name].expand(segment.size(1)) - np.log(segment.size(1))
                for name, segment in segments.items()
            ]
        )
        if not self.settings.segment_bias:
            bias = 0 * bias

        def compute_logits(start: int, end: int, caches: dict) -> Tensor:
            """Return the logits at positions start to end, (B, end - start, V)."""
            mask = self.causal_mask[start * NUM_HEADS : end * NUM_HEADS, :end]
            tokens = self.symbol_embedding(sequence[:, start:end])
            tokens += self.position_embedding.weight[start:end]
            for layer in self.layers:
                tokens = layer(tokens, caches.setdefault(layer, []), mask, memory, bias)
            return torch.einsum("bld,ldv->blv", self.norm(tokens), head[start:end])

        # Position 0 is the start token. Evaluation takes the likeliest symbols.
        sequence = memory.new_full((len(memory), length + 1), pad_id).long()
        caches: dict = {}
        with torch.no_grad():
            for i in range(length):
                logits = compute_logits(i, i + 1, caches).squeeze(1)
                symbol = sample_categorical(logits) if self.training else logits.argmax(1)
                sequence[:, i + 1] = symbol

        # One teacher-forced pass gives the gradient more cheaply than L decoding steps.
        policy = Categorical(logits=compute_logits(0, length, {}), validate_args=False)
        symbols = sequence[:, 1:]
        is_eos = symbols == pad_id
        symbol_mask = (is_eos.cumsum(1) == is_eos) & dialog_mask[:, None]  # up to the first EOS
        return Message(
            symbols.where(symbol_mask, pad_id),
            (policy.log_prob(symbols) * symbol_mask).sum(1),
            policy.entropy().mean(1),
        )


class ListenerOutput(NamedTuple):
    """A node for the Guide, an action for the Tourist."""

    index: Tensor  # type: ignore[assignment]  # (B,)
    logits: Tensor  # (B, candidates)
    history_embedding: Tensor  # (B, D): mean(e_H), which Figure 4 plots


class Agent(nn.Module):
    """The parameters of one agent. The Tourist and the Guide share none."""

    def __init__(self, settings: Settings):
        super().__init__()
        self.settings = settings
        self.env_enc = EnvEnc(settings)
        self.dial_enc = DialEnc(settings)
        self.dial_dec = DialDec(settings)
        self.bearing_embedding = build_embedding(12, settings.width, std=0.1)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def score_candidates(self, history: Tensor, candidates: Tensor, mask: Tensor) -> ListenerOutput:
        """Eq. 4 and 14: pred_i = softmax_i(mean(e_H) . candidate_i), for candidates ([B,] n, D)."""
        history_embedding = query = history.mean(1)
        if self.settings.cosine_scores:  # addition: logits do not shrink as the history grows
            query = self.log_scale.exp() * F.normalize(query)
            candidates = F.normalize(candidates, dim=-1)
        logits = (query[:, None] @ candidates.mT).squeeze(1).where(mask, -inf)
        index = logits.argmax(1)  # Algorithm 1, line 5
        if self.training and self.settings.listener == "sign":  # REINFORCE needs a sample
            index = sample_categorical(logits)
        return ListenerOutput(index, logits, history_embedding)


# ----------------------------------------------------------------------------------------- Rollout
class GameConfig(NamedTuple):
    turn_count: int
    start: str  # the Guide is told the node: "unknown" never, "known" at first, "tracked" always
    dialog: str = "always"  # a key of STRATEGIES
    moving: bool = True  # if not, the Tourist stands still and there is no goal
    speakers: tuple = TOURIST, GUIDE
    teacher_forcing: bool = False  # the Tourist takes the optimal action, whichever it selects
    gradient_turns: range = range(1000)  # the turns that are backpropagated


class AgentState:
    """One agent in a batch of episodes."""

    def __init__(self, agent: Agent, house: House, role: int, config: GameConfig):
        self.agent = agent
        self.house = house
        self.dialog: dict = {}  # H_dialog: (turn, speaker) -> symbols
        self.context: dict = {}  # the segments of DialDec's memory, by name
        if TOURIST in config.speakers:  # (K, 36, D). Nodes are encoded independently
            self.panoramas = agent.env_enc.encode_panoramas(house.views[role])

    def encode_history(self, turn: int) -> None:
        if self.dialog:
            self.context["history"] = self.agent.dial_enc(self.dialog, turn)


class Tourist(AgentState):
    """Sections 4.3 and 4.4. Reads only its current node, and never the goal."""

    def __init__(self, agent: Agent, house: House, config: GameConfig):
        super().__init__(agent, house, TOURIST, config)
        self.actions: list = []  # H_act, newest first
        if GUIDE in config.speakers:
            self.all_candidates = agent.env_enc.encode_actions(house.action_features[TOURIST])

    def generate_message(self, node: Tensor, heading: Tensor, dialog_mask: Tensor) -> Message:
        """Eq. 16: e = concat(e_o, e_H, e_Hact, e_a)."""
        view_index = torch.arange(VIEW_COUNT, device=node.device)
        bearing = (view_index - (heading[:, None] / VIEW_ANGLE).round().long()) % 12
        panorama = self.panoramas.index_select(0, node)
        self.context["panorama"] = panorama + self.agent.bearing_embedding(bearing)
        if self.actions:
            self.context["path"] = self.agent.env_enc.encode_paths(torch.stack(self.actions, 1))
        return self.agent.dial_dec(self.context, dialog_mask)

    def select_action(self, node: Tensor, history: Tensor | None) -> ListenerOutput:
        """Eq. 14."""
        mask = self.house.action_mask[node]
        self.candidates = self.all_candidates.index_select(0, node)  # (B, M, D)
        if history is None:  # no dialog, so a random walk: any action but stop
            logits = F.pad(mask[:, 1:], (1, 0)).log()
            return ListenerOutput(sample_categorical(logits), logits, logits)
        return self.agent.score_candidates(history, self.candidates, mask)

    def is_uncertain(self, node: Tensor, turn: int) -> Tensor:
        """Section 5.4: whether the probabilities of the top two actions are within rho."""
        action = self.select_action(node, self.agent.dial_enc(self.dialog, turn))
        best, second = action.logits.softmax(1).topk(2).values.T
        return best - second <= self.agent.settings.rho

    def act(self, node: Tensor) -> ListenerOutput:
        """Algorithm 1, lines 4 to 8, and Eq. 15: e_a = sum_i pred_i e_a^i."""
        action = self.select_action(node, self.context.get("history"))
        self.actions.insert(0, self.house.action_features[TOURIST, node, action.index])
        self.context["decision"] = action.logits.detach().softmax(1)[:, None] @ self.candidates
        return action


class Guide(AgentState):
    """Sections 4.1 and 4.2. Reads the map and the goal, and never the Tourist's state."""

    def __init__(self, agent: Agent, house: House, config: GameConfig, goals: Tensor):
        super().__init__(agent, house, GUIDE, config)
        self.node_mask = house.action_mask[:, STOP_ACTION]
        self.nodes = torch.arange(len(self.node_mask), device=goals.device)
        self.optimal_action = house.optimal_action[goals]  # (goals, K)
        if not config.moving:
            self.optimal_action = self.optimal_action[:1].fill_(STOP_ACTION)
        if GUIDE in config.speakers and config.start != "tracked":
            self.routes = self.encode_routes(self.nodes.expand_as(self.optimal_action))

    def predict_location(self) -> ListenerOutput:
        """Eq. 4."""
        history = self.context["history"]
        return self.agent.score_candidates(history, self.panoramas.mean(1), self.node_mask)

    def encode_routes(self, node: Tensor) -> Tensor:
        """Encode the shortest routes from nodes (goals, n) -> (goals, n, ROUTE_LENGTH, D)."""
        steps = []
        for _ in range(ROUTE_LENGTH):
            action = self.optimal_action.gather(1, node)
            steps.append(self.house.action_features[GUIDE, node, action])
            node = self.house.next_node[node, action]
        return self.agent.env_enc.encode_paths(torch.stack(steps, 2))  # Eq. 7: concat(steps)

    def generate_message(self, belief: Tensor, node: Tensor | None, dialog_mask: Tensor) -> Message:
        """Eq. 10 and 11: e = concat(e_o, e_p, e_H). `node` is None unless the Guide is told it."""
        by_goal = len(self.optimal_action), -1
        if node is None:
            # Eq. 5: e_o = sum_i pred_i e_o^i. Eq. 9: e_p = sum_i pred_i e_p^i.
            panorama = torch.einsum("bk,kvd->bvd", belief, self.panoramas)
            route = torch.einsum("gbk,gksd->gbsd", belief.unflatten(0, by_goal), self.routes)
        else:  # the same sums, for a one-hot belief
            panorama = self.agent.env_enc.encode_panoramas(self.house.views[GUIDE, node])
            route = self.encode_routes(node.view(by_goal))
        self.context.update(panorama=panorama, route=route.flatten(0, 1))
        return self.agent.dial_dec(self.context, dialog_mask)


class EpisodeBatch(NamedTuple):
    starts: Tensor  # (B,)
    headings: Tensor  # (B,)
    goals: Tensor  # (goals,): the batch is split evenly among them, in order


@dataclass
class RolloutStep:
    node: Tensor
    optimal_action: Tensor
    dialog_mask: Tensor  # (B,): the episodes that talk in this turn
    tourist_message: Message | None = None
    location: ListenerOutput | None = None
    guide_message: Message | None = None
    action: ListenerOutput | None = None


class Rollout(NamedTuple):
    steps: list  # of RolloutStep
    nodes: Tensor  # (B, turns + 1)
    headings: Tensor  # (B, turns + 1)
    beliefs: Tensor  # (B, turns, K): the Guide's distribution over the Tourist's node


def scramble_messages(speaker: int, symbols: Tensor, pad_id: int) -> Tensor:
    """Give each episode another episode's message, or silence if there is no other."""
    if len(symbols) == 1:
        return symbols.clamp(pad_id)
    order = torch.randperm(len(symbols), device=symbols.device)
    return symbols.index_copy(0, order, symbols[order.roll(1)])


def mute_speaker(muted: int, speaker: int, symbols: Tensor, pad_id: int) -> Tensor:
    return symbols.clamp(pad_id) if speaker == muted else symbols


Channel = Callable  # (speaker, sent symbols, pad_id) -> received symbols
CHANNELS: dict = {
    "intact": lambda speaker, symbols, pad_id: symbols,
    "mute-tourist": partial(mute_speaker, TOURIST),
    "mute-guide": partial(mute_speaker, GUIDE),
    "scrambled": scramble_messages,
}
INTACT = CHANNELS["intact"]


def play(
    agents: Any, house: House, batch: EpisodeBatch, config: GameConfig, channel: Channel = INTACT
) -> Rollout:
    """Algorithm 1, less its first move, which would come before any message."""
    node, heading, goals = batch
    goal = goals.repeat_interleave(len(node) // len(goals))
    tourist = Tourist(agents.tourist, house, config)
    guide = Guide(agents.guide, house, config, goals)
    states = tourist, guide
    belief = guide.node_mask.log().softmax(0).expand(len(node), -1)  # uniform

    def send_message(speaker: int, message: Message) -> Message:
        """These symbols are all that passes between the agents."""
        symbols = states[speaker].dialog[turn, speaker] = message.symbols
        states[1 - speaker].dialog[turn, speaker] = channel(speaker, symbols, agents.settings.vocab)
        return message

    def set_grad_mode(turn: int) -> Any:
        """As in Algorithm 1, a move counts to the next turn, whose first message it feeds."""
        return torch.set_grad_enabled(torch.is_grad_enabled() and turn in config.gradient_turns)

    steps = []
    nodes = [node]
    headings = [heading]
    beliefs = []
    for turn in range(config.turn_count):
        talks = STRATEGIES[config.dialog].should_talk(
            turn, partial(tourist.is_uncertain, node, turn)
        )
        speakers = () if talks is False else config.speakers
        dialog_mask = torch.ones_like(node).bool() & talks
        step = RolloutStep(node, house.optimal_action[goal, node], dialog_mask)

        with set_grad_mode(turn):
            if TOURIST in speakers:  # lines 9 to 15
                message = tourist.generate_message(node, heading, dialog_mask)
                step.tourist_message = send_message(TOURIST, message)
                guide.encode_history(turn)
                step.location = guide.predict_location()
                probs = step.location.logits.detach().softmax(1)
                belief = probs.where(dialog_mask[:, None], belief)
            known_node = None
            if config.start == "tracked" or (config.start == "known" and turn == 0):
                known_node = node
                belief = (guide.nodes == node[:, None]).float()
            if GUIDE in speakers:  # lines 16 to 19
                message = guide.generate_message(belief, known_node, dialog_mask)
                step.guide_message = send_message(GUIDE, message)

        with set_grad_mode(turn + 1):
            if GUIDE in config.speakers:  # line 3; in a silent turn too, since messages age
                tourist.encode_history(turn)
            if config.moving:  # lines 4 to 8
                step.action = tourist.act(node)
                action = step.optimal_action if config.teacher_forcing else step.action.index
                heading = heading.where(action == STOP_ACTION, house.next_heading[node, action])
                node = house.next_node[node, action]

        steps.append(step)
        nodes.append(node)
        headings.append(heading)
        beliefs.append(belief)
    return Rollout(steps, *(torch.stack(values, 1) for values in (nodes, headings, beliefs)))


# ------------------------------------------------------------------------------------------ Losses
def compute_reward(output: ListenerOutput, target: Tensor) -> Tensor:
    """R_loc and R_move: +1 if the listener is right, and -1 otherwise."""
    return 2.0 * (output.index == target) - 1


def compute_speaker_loss(message: Message, reward: Tensor, settings: Settings) -> Tensor:
    """REINFORCE: -R log pi(U | S), for each episode."""
    if settings.variable_length:
        reward = reward - settings.length_penalty * (message.symbols < settings.vocab).sum(1)
    loss = -reward * message.log_prob
    return loss.detach() if settings.frozen_speakers else loss


def compute_listener_loss(output: ListenerOutput, target: Tensor, settings: Settings) -> Tensor:
    """Eq. 18 to 20 have no term for Eq. 4 and 14. Section 4.5 says REINFORCE: --listener sign."""
    weight: Any = 1  # addition: cross-entropy with the right answer
    if settings.listener == "sign":  # -R log pi of the listener's own choice
        weight = compute_reward(output, target)
        target = output.index
    return weight * F.cross_entropy(output.logits, target, reduction="none")


def compute_dialog_loss(settings: Settings, rollout: Rollout, config: GameConfig) -> dict:
    """Return "loss" and the other columns of log.csv. Only rewards pass between the agents.

    Eq. 20: -1/T sum_t (R_loc[t] + R_move[t]) log pi(U_t^T) + (R_loc[t+1] + R_move[t]) log pi(U_t^G)
    Eq. 18: the same without R_move, since the Tourist stands still.
    Eq. 19: the same without R_loc, since the Guide is told the node.

    t counts dialogs, so R_move[t] sums the moves from dialog t to the next.
    """
    log = defaultdict(list)  # a (B,) tensor for each turn; those named *_loss are trained
    r_loc = r_move = next_r_loc = rollout.headings.new_zeros(())

    def score_listener(name: str, output: ListenerOutput, target: Tensor, mask: Any) -> Tensor:
        reward = compute_reward(output, target)
        log[name + "_loss"].append(mask * compute_listener_loss(output, target, settings))
        log[name + "_reward"].append(mask * reward)
        log[name + "_accuracy"].append(100.0 * mask * (output.index == target))
        return reward

    def score_speaker(name: str, message: Message | None, reward: Tensor) -> None:
        if message:
            log[name + "_loss"].append(compute_speaker_loss(message, reward, settings))
            log[name + "_entropy"].append(message.entropy)

    for step in reversed(rollout.steps):
        mask = step.dialog_mask
        if step.action:
            r_move = r_move + score_listener("move", step.action, step.optimal_action, 1)
        if step.location and config.start != "tracked":
            r_loc = score_listener("location", step.location, step.node, mask)
        score_speaker("tourist", step.tourist_message, r_loc + r_move)
        score_speaker("guide", step.guide_message, next_r_loc + r_move)
        r_move = r_move.masked_fill(mask, 0)
        next_r_loc = r_loc.where(mask, next_r_loc)
    loss: Any = sum(sum(log[name]) for name in log if name.endswith("_loss")) / config.turn_count
    return {"loss": loss.mean()} | {name: torch.cat(log[name]).mean() for name in log}


# ---------------------------------------------------------------------------------------- Training
class Agents(nn.Module):
    """The model. Training and evaluation use only these methods, `Settings` and `get_stages`."""

    def __init__(self, settings: Settings):
        super().__init__()
        self.settings = settings
        self.tourist = Agent(settings)
        self.guide = Agent(settings)

    def rollout(self, *args: Any) -> Rollout:
        return play(self, *args)

    def compute_loss(self, *args: Any) -> dict:
        return compute_dialog_loss(self.settings, *args)

    def encode_panoramas(self, house: House) -> Tensor:
        """Return the Tourist's pooled panoramas, (K, D), for Figure 4a."""
        return self.tourist.env_enc.encode_panoramas(house.views[TOURIST]).mean(1)

    def encode_actions(self, house: House) -> Tensor:
        """Return the Guide's encoding of each action, (K, M, D), for Figure 4b."""
        return self.guide.env_enc.encode_actions(house.action_features[GUIDE])


# Addition, --no-lr-multipliers: the paper has one rate. The first key in a parameter's name counts.
LR_MULTIPLIERS = {
    "tourist.dial_dec": 0.1,
    "segment_bias": 200,
    "cross_attention.query_proj": 4,
    "dial_enc.symbol_embedding": 30,
    "log_scale": 10,
    "encoder.layers": 0.03,
    "env_enc.norm": 0.03,
    "dial_dec.layers": 0.3,
}


class Stage(NamedTuple):
    name: str
    configs: list  # the GameConfig of each update
    hops: tuple  # the minimum and maximum distance from start to goal
    batch_size: int
    learning_rate: float
    lr_multipliers: dict
    goal_count: int = 5  # Eq. 8 encodes a route from every node to each goal, so a batch shares few
    decay_fraction: float = 0.33  # the learning rate falls to 0 over this last part of the stage


def get_stages(settings: Settings) -> list:
    """Section 4.5: two pre-training stages, then the joint stage."""
    turn_count = settings.turns
    dialog = settings.dialog
    localisation = GameConfig(turn_count, "unknown", dialog, moving=False)
    movement = GameConfig(turn_count, "tracked", dialog)
    if settings.short_pretraining:  # addition: one message, and the moves that it has to cover
        localisation = GameConfig(1, "unknown", moving=False, speakers=(TOURIST,))
        movement = GameConfig(STRATEGIES[dialog].span, "tracked", "beginning", speakers=(GUIDE,))
    # Addition, --no-teacher-forcing: after a wrong move, the rest of an instruction is noise.
    movement = movement._replace(teacher_forcing=settings.teacher_forcing)

    # Addition, --gradient-stride 1: DialEnc's backward pass is half of an update. The phase
    # rotates, so the gradients of `stride` updates sum to the full one in expectation.
    stride = min(settings.gradient_stride, turn_count)
    navigation = [
        GameConfig(
            turn_count, settings.start, dialog, gradient_turns=range(i % stride, 1000, stride)
        )
        for i in range(settings.navigation_updates)
    ]

    hops = (4, 6) if settings.dataset == "r2r" else (1, 20)
    movement_hops = (0, 10) if settings.any_distance else hops  # addition: stopping is practised
    multipliers = LR_MULTIPLIERS if settings.lr_multipliers else {}
    batch_size = settings.pretraining_batch
    pretraining = batch_size, settings.pretraining_rate, multipliers, batch_size
    stages = [
        Stage(
            "localisation", [localisation] * settings.localisation_updates, (0, 20), *pretraining
        ),
        Stage("movement", [movement] * settings.movement_updates, movement_hops, *pretraining),
        Stage(
            "navigation",
            navigation,
            hops,
            settings.navigation_batch,
            settings.navigation_rate,
            {} if settings.movement_updates else multipliers,  # they are for learning from scratch
        ),
    ]
    return [stage for stage in stages if stage.configs and dialog != "never"]


def sample_batch(start_goal_weights: Tensor, stage: Stage) -> EpisodeBatch:
    """Draw episodes in one house, by weights of shape (K goals, K starts)."""
    batch_size = stage.batch_size
    goal_count = gcd(batch_size, stage.goal_count)
    goals = start_goal_weights.sum(1).multinomial(goal_count, replacement=True)
    starts = start_goal_weights[goals].multinomial(batch_size // goal_count, replacement=True)
    headings = tau * torch.rand(batch_size, device=goals.device)
    return EpisodeBatch(starts.flatten(), headings, goals)


def build_optimizer(agents: Agents) -> Adam:
    """Each `lr` is a tensor on the device, so that a CUDA graph reads its current value."""
    groups: dict = {}
    for name, parameter in agents.named_parameters():
        key = next((key for key in LR_MULTIPLIERS if key in name), "")
        group = groups.setdefault(key, {"key": key, "lr": parameter.new_zeros(()), "params": []})
        group["params"].append(parameter)
    return Adam(groups.values(), betas=(0.9, 0.99), fused=True, capturable=parameter.is_cuda)


def train_step(
    agents: Agents,
    optimizer: Adam,
    stage: Stage,
    config: GameConfig,
    start_goal_weights: Tensor,
    *house: Tensor,
) -> dict:
    """Make one update, with static shapes and no host synchronisation. Returns a row of log.csv."""
    batch = sample_batch(start_goal_weights, stage)
    rollout = agents.train().rollout(House(*house), batch, config, INTACT)
    log = agents.compute_loss(rollout, config)
    optimizer.zero_grad()
    log["loss"].backward()
    # Clipped separately, so that neither agent's step depends on the other's gradient.
    log["grad_norm"] = sum(nn.utils.clip_grad_norm_(a.parameters(), 1) for a in agents.children())
    optimizer.step()
    return tree_map(Tensor.detach, log)


def make_graphed_step(step_fn: Callable, all_inputs: list) -> Callable:
    """Wrap `step_fn(config, *inputs)`: run it eagerly once per config, then as a CUDA graph.

    A graph has fixed shapes and addresses, so inputs are copied into zero-padded buffers.
    """
    buffers = [
        tensors[0].new_zeros(*np.max([tensor.shape for tensor in tensors], 0))
        for tensors in zip(*all_inputs)
    ]
    graphs = {}

    def run_step(config: GameConfig, *inputs: Tensor) -> dict:
        for buffer, tensor in zip(buffers, inputs):
            buffer.zero_()[*map(slice, tensor.shape)] = tensor
        if config not in graphs:
            log = step_fn(config, *buffers)  # sets up the optimizer's state and cuBLAS
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph):
                    graphs[config] = graph, step_fn(config, *buffers)
            except RuntimeError as error:
                raise InputError(f"cannot capture the update; use --no-cuda-graphs: {error!r:.99}")
            return log
        graph, log = graphs[config]
        graph.replay()
        return tree_map(Tensor.clone, log)

    return run_step


def run_training_loop(
    agents: Agents, optimizer: Adam, curriculum: list, done_count: int, use_graphs: bool
) -> Iterator:
    """Make the updates after the first `done_count`, and yield each one's stage, number and log.

    `curriculum` has each stage, with the inputs of `train_step` for each training house.
    """
    for stage, house_inputs in curriculum:
        step_fn: Any = partial(train_step, agents, optimizer, stage)
        if use_graphs and house_inputs[0][0].is_cuda:
            step_fn = make_graphed_step(step_fn, house_inputs)
        update_count = len(stage.configs)
        for update in range(done_count, update_count):
            # Each update has its own seed, so a resumed run equals an uninterrupted one.
            rng = Random(f"{agents.settings.seed} {stage.name} {update}")
            torch.manual_seed(rng.getrandbits(63))
            warm_up = 20 * (update + 1) / update_count
            decay = (1 - update / update_count) / stage.decay_fraction
            learning_rate = stage.learning_rate * min(1, warm_up, decay)
            for group in optimizer.param_groups:
                group["lr"].fill_(learning_rate * stage.lr_multipliers.get(group["key"], 1))
            yield stage.name, update + 1, step_fn(stage.configs[update], *rng.choice(house_inputs))
        done_count = max(0, done_count - update_count)


# ==================== That is the whole method, and a reader may stop here. ====================

# -------------------------------------------------------------------------------------------- Data
VALIDATION = "val_seen", "val_unseen"
FEATURE_FILES = {"same": ["features.tsv"], "different": ["tourist.tsv", "guide.tsv"]}
SPLIT_FILES = {"r2r": "r2r/R2R_{}.json", "cvdn": "cvdn/{}.json"}
GRAPH_FILE = "connectivity/{}_connectivity.json"


class InputError(Exception):
    """A mistake in a file or an option. It is shown as one line, with exit status 2."""


def check_input(condition: object, message: str, *values: object) -> None:
    """As in logging, `message` is a %-template if there are `values`."""
    if not condition:
        raise InputError(message % values if values else message)


def log_status(*values: object) -> None:
    with suppress(OSError):  # a closed terminal must not end the run
        print(*values, file=sys.stderr)


@contextmanager
def wrap_parse_errors(location: object, problem: str) -> Iterator:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, json.JSONDecodeError):
            problem = "cut off, or " + problem
        raise InputError(f"{location}: {problem} ({error!r:.99})")


class NavGraph:
    """A graph of viewpoint ids, with their positions and shortest distances in metres."""

    def __init__(self, graph: nx.Graph, xyz: Any):
        self.graph = graph
        self.viewpoint_ids = list(graph)
        self.viewpoint_to_index = dict(zip(graph, count()))
        self.xyz = np.asarray_chkfinite([*map(xyz.get, graph)], float).reshape(len(graph), 3)
        for a, b in graph.edges:  # with an edge of length 0, a route could loop for ever
            graph[a][b]["weight"] = max(dist(xyz[a], xyz[b]), 1e-9)
        self.distances = nx.floyd_warshall_numpy(graph)

    def get_distance(self, viewpoint: str, *targets: str) -> float:
        """Return the metres along the graph to the nearest of `targets`."""
        index = self.viewpoint_to_index
        return min(self.distances.item(index[viewpoint], index[target]) for target in targets)


@dataclass(frozen=True)
class Episode:
    id: int
    scan: str
    start: str
    heading: float
    goal: str  # where the Guide leads: the end of R2R's path, or of CVDN's planner path
    region: tuple  # goal progress is measured to the nearest of these viewpoints
    scored_end: str  # NE, SR and SPL are measured to this
    game: int  # CVDN cuts a game into several episodes
    game_start: str


def format_id(id: object) -> str:
    """A spreadsheet or pandas writes the id 4332 as 4332.0."""
    return str(id).removesuffix(".0")


def get_scans(episodes: Any) -> Any:
    """Return the episodes' houses as a set, in order of first appearance."""
    return {episode.scan: None for episode in episodes}.keys()


def make_episode(id: int, scan: str, start: str, heading: float, goal: str) -> Episode:
    return Episode(id, scan, start, heading, goal, (goal,), goal, id, start)


@dataclass
class Features:
    """A stream of (scan, viewpoint, (36, width) array), since a file can be larger than memory."""

    origin: object
    read_panoramas: Callable

    def __post_init__(self) -> None:
        self.pooled = defaultdict(list)
        self.digest = sha256()
        for scan, viewpoint, views in self.read_panoramas():
            self.pooled[scan].append(views.mean(0))
            self.digest.update(f"{scan} {viewpoint}".encode() + views.tobytes())


@dataclass
class Data:
    description: str
    directory: Path | None  # None for generated houses
    digest: str
    nav_graphs: dict  # scan -> NavGraph
    training_scans: list
    episodes: dict  # split -> its episodes; "train" only for CVDN's official ones
    features: list  # one Features for both agents, or one each
    exclusions: str = ""

    @property
    def validation(self) -> list:
        return self.episodes.get("val_unseen", []) + self.episodes.get("val_seen", [])

    def retarget_to_region(self, episode: Episode) -> Episode:
        """Return the episode with the nearest viewpoint of its goal region as the goal."""
        distance = partial(self.nav_graphs[episode.scan].get_distance, episode.start)
        return replace(episode, goal=min(episode.region, key=distance))


def load_nav_graph(path: Path) -> NavGraph:
    graph: Any = nx.Graph()
    with wrap_parse_errors(path, "not a connectivity graph"):
        records = json.loads(path.read_bytes())
        xyz = {record["image_id"]: record["pose"][3:12:4] for record in records}
        check_input(len(xyz) == len(records), "%s: a viewpoint is listed twice", path)
        for a in records:
            flags = a["unobstructed"]
            check_input(
                {a["included"], *flags} <= {0, 1}, "%s: a flag is neither true nor false", path
            )
            check_input(
                len(records) <= 2000 and sum(flags) <= 64,
                "%s: the limit is 64 neighbours for a viewpoint, and 2000 viewpoints",
                path,
            )
            check_input(not any(a["pose"][12:15]), "%s: a pose is NaN, or not row-major 4x4", path)
            for b, unobstructed in zip(records, flags, strict=True):
                if unobstructed and a["included"] and b["included"] and a is not b:
                    graph.add_edge(a["image_id"], b["image_id"])
        return NavGraph(graph, xyz)


def parse_episode(record: dict, dataset: str) -> Episode:
    scan = record["scan"]
    if dataset == "r2r":
        path = record["path"]
        return make_episode(record["path_id"], scan, path[0], float(record["heading"]), path[-1])
    start = record["start_pano"]["pano"]
    *_, goal = record["planner_path"]
    player_path = record["player_path"]
    return Episode(
        record["inst_idx"],
        scan,
        start,
        float(record["start_pano"]["heading"]),
        goal,
        tuple(record["end_panos"]),
        player_path[-1] if goal in player_path[1:] else goal,  # the official "trusted" path
        record["game_idx"],
        (record["nav_history"] or [start])[0],
    )


def load_episodes(path: Path, dataset: str) -> list:
    with wrap_parse_errors(path, f"not a list of {dataset.upper()} episodes"):
        episodes = [parse_episode(record, dataset) for record in json.loads(path.read_bytes())]
        check_input(
            any(episode.region != (episode.start,) for episode in episodes),
            "%s: no episodes, or none with a goal",
            path,
        )
        id, occurrences = Counter(episode.id for episode in episodes).most_common()[0]
    check_input(occurrences == 1, "%s: episode %s is listed twice", path, id)
    return episodes


def check_episode(episode: Episode, nav_graph: NavGraph, path: Path) -> None:
    location = f"{path}, episode {episode.id}"
    check_input(
        episode.region and isfinite(episode.heading), "%s: no goal, or NaN heading", location
    )
    for node in episode.goal, episode.scored_end, episode.game_start, *episode.region:
        with wrap_parse_errors(location, "a viewpoint is not on its graph"):
            distance = nav_graph.get_distance(episode.start, node)
        check_input(distance < inf, "%s: its start and %s are not connected", location, node)


def read_panoramas(path: Path) -> Iterator:
    """Read rows of scanId, viewpointId, image_w, image_h, vfov and base64 of 36 float32 vectors."""
    first_width = 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            location = f"{path}, line {line_number}"
            scan, *cells = [cell.strip('" ') for cell in line.strip().split("\t", 5)]
            if scan.lower() in ("", "scanid"):  # a blank line or a header
                continue
            check_input(
                len(cells) == 5,
                "%s: expected 6 tab-separated columns; for HDF5, use `emnav-suite data convert`",
                location,
            )
            with wrap_parse_errors(location, "cut off, or not 36 float32 vectors in base64"):
                views = np.frombuffer(b64decode(cells[4]), "<f4").reshape(VIEW_COUNT, -1)
            _, width = views.shape
            first_width = first_width or width
            check_input(
                first_width == width <= 8192,
                "%s: feature dimension is %d; it must be the same in all rows, and at most 8192",
                location,
                width,
            )
            # Float16 pairs have 8 times their range of exponents when read as float32, whereas
            # the low bits of true float32 values include NaNs when read as float16.
            is_float16 = np.ptp(np.frexp(views)[1]) > 40 and np.isfinite(views.view("f2")).all()
            check_input(
                abs(views).max() < 1e15 and not is_float16,
                "%s: a feature is NaN, float16 or float64; expected float32",
                location,
            )
            yield scan, cells[0], views


def import_from_suite(name: str) -> Any:
    try:
        return import_module("emnav_suite." + name)
    except ModuleNotFoundError:
        raise InputError(
            "--recipe improved and runs of formats 1 and 2 need emnav_suite: "
            "`pip install .` in the emnav repository"
        )


def load_data(folder: Any, settings: Settings) -> Data:
    """Return generated houses, or a directory's splits in the houses with a graph and features."""
    dataset = settings.dataset
    if not folder:
        return generate_data(settings.generated_houses, dataset, settings.views)
    directory = Path(folder)
    check_input(directory.is_dir(), "%s: no such directory; give --data", folder)
    paths = {}
    listed = {}
    for split in *VALIDATION, "train":
        source = dataset
        if split == "train" and not (directory / "cvdn/train.json").exists():
            source = "r2r"
        path = paths[split] = directory / SPLIT_FILES[source].format(split)
        listed[split] = load_episodes(path, source) if path.exists() else []
    files = [directory / name for name in FEATURE_FILES[settings.views]]
    features = [Features(file, partial(read_panoramas, file)) for file in files]

    nav_graphs = {}
    missing = []
    for scan in get_scans(chain(*listed.values())):
        path = directory / GRAPH_FILE.format(scan)
        if path.exists() and all(scan in source.pooled for source in features):
            nav_graphs[scan] = load_nav_graph(path)
        else:
            missing.append(str(scan))
    episodes: dict = {}
    for split, path in paths.items():
        for episode in listed[split]:
            if episode.scan in nav_graphs:
                check_episode(episode, nav_graphs[episode.scan], path)
                episodes.setdefault(split, []).append(episode)
        if split not in episodes:
            missing.append(path.name)
    exclusions = ", ".join(missing)
    message = f"Left out, for no file, no graph or no features in {files[-1]}: {exclusions}"
    check_input(episodes.keys() & VALIDATION, message)
    if missing:
        log_status(message)

    training_scans = sorted(get_scans(episodes.get("train", [])) - get_scans(listed["val_unseen"]))
    if source == "r2r":  # training samples its own starts and goals
        episodes.pop("train", None)
    graphs = [(each.xyz.tolist(), list(each.graph.edges)) for each in nav_graphs.values()]
    digest = compute_digest([f.digest.digest() for f in features], episodes, training_scans, graphs)

    description = "houses and features from files"
    with suppress(InputError):  # the suite knows Matterport3D's scan ids, and its own feature files
        description = import_from_suite("labels").describe_data(nav_graphs, listed, paths, features)
    if training_scans and source != dataset:  # `source` is that of the training split
        description += "; trained on R2R's houses"
    return Data(
        description, directory, digest, nav_graphs, training_scans, episodes, features, exclusions
    )


def compute_digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()


def fit_whitening(data: Data, features: Features) -> tuple:
    """Return the mean, and the 64 scaled principal axes, of the training houses' panoramas."""
    check_input(data.training_scans, "the data has no training house outside val_unseen")
    rows = torch.tensor(np.concatenate([features.pooled[s] for s in data.training_scans])).double()
    scale = rows.std(0).reciprocal().nan_to_num(posinf=0)  # a constant feature is dropped
    variances, axes = torch.linalg.eigh(torch.atleast_2d((rows * scale).T.cov()))
    axes = scale[:, None] * axes * variances.rsqrt().where(variances > 1e-6, 0)
    axes = F.pad(axes.flip(1), (0, FEATURE_DIM - len(axes)))  # pads or truncates
    return rows.mean(0).float(), (axes / 3).float()  # a view varies 3 times as much as their mean


def build_house(nav_graph: NavGraph, views: Tensor, device: Any = "cpu") -> House:
    """`views` is ([1 or 2 agents,] K, 36, FEATURE_DIM)."""
    views = views.expand(2, -1, -1, -1)
    candidates = [
        torch.tensor([nav_graph.viewpoint_to_index[other] for other in (viewpoint, *neighbours)])
        for viewpoint, neighbours in nav_graph.graph.adjacency()
    ]
    padded = nn.utils.rnn.pad_sequence(candidates, True, -1)  # (K, M), padded with -1
    node = padded[:, :1]
    action_mask = padded >= 0
    next_node = padded.where(action_mask, node)
    is_stop = next_node == node

    # An action is shown by the view that faces it.
    xyz = torch.tensor(nav_graph.xyz)
    edge_vector = xyz[next_node] - xyz[node]
    x, y, z = edge_vector.unbind(2)
    heading = x.atan2(y) % tau
    elevation = (z.atan2(x.hypot(y)) / VIEW_ANGLE).round().clamp(-1, 1)
    view_index = 12 * (1 + elevation) + (heading / VIEW_ANGLE).round() % 12
    action_features = F.pad(views[:, node, view_index.long()] * ~is_stop[..., None], (0, 1))
    action_features[..., -1] = is_stop * FEATURE_DIM**0.5  # the norm of a typical view

    cost = edge_vector.norm(dim=2).clamp(1e-9).masked_fill(is_stop, inf)
    optimal_action = torch.stack(
        [(cost + row[next_node]).argmin(1) for row in torch.tensor(nav_graph.distances)]
    )
    optimal_action.fill_diagonal_(STOP_ACTION)
    next_node_on_path = next_node[node.T, optimal_action]
    hop_count = torch.eye(len(node)).long() - 1
    while (reached := (hop_count < 0) & (hop_count.gather(1, next_node_on_path) >= 0)).any():
        hop_count[reached] = hop_count.max() + 1
    graph = edge_vector, next_node, heading.float(), action_mask, optimal_action, hop_count
    return House(*(tensor.to(device) for tensor in (views, action_features, *graph)))


def build_houses(data: Data, whitening: list, device: Any = "cpu") -> dict:
    views = defaultdict(list)
    for features, (mean, axes) in zip(data.features, whitening):
        origin = features.origin
        whitened = {}
        for scan, viewpoint, raw in features.read_panoramas():
            _, width = raw.shape
            check_input(
                width == len(mean),
                "%s: feature dimension is %d, expected %d as in training",
                origin,
                width,
                len(mean),
            )
            check_input((viewpoint, scan) not in whitened, "%s has %s twice", origin, viewpoint)
            # NumPy subtracts, since torch's aligned temporaries fragment the heap by gigabytes.
            whitened[viewpoint, scan] = torch.asarray(raw - mean.numpy()) @ axes
        for scan, nav_graph in data.nav_graphs.items():
            with wrap_parse_errors(origin, "no features for a viewpoint of house " + scan):
                rows = torch.stack([whitened.pop((v, scan)) for v in nav_graph.graph])
            check_input(rows.std(0).any(), "%s: zero or constant features in %s", origin, scan)
            views[scan].append(rows)
    return {s: build_house(data.nav_graphs[s], torch.stack(views[s]), device) for s in views}


def get_house_inputs(stage: Stage, data: Data, houses: dict) -> list:
    """Return, for each training house, weights over (goal, start) and then the house's tensors."""
    house_inputs = []
    for scan in data.training_scans:
        hops = houses[scan].hop_count
        # Dividing by the number of pairs at each distance makes every distance equally likely.
        weights = (hops == hops.clamp(*stage.hops)) / (hops + 1).flatten().bincount()[hops + 1]
        if stage.name == "navigation" and "train" in data.episodes:
            weights.zero_()
            index = data.nav_graphs[scan].viewpoint_to_index
            for episode in data.episodes["train"]:
                if episode.scan == scan:
                    for goal in episode.goal, data.retarget_to_region(episode).goal:
                        weights[index[goal], index[episode.start]] += 1
        if weights.any():
            house_inputs.append((weights, *houses[scan]))
    check_input(
        house_inputs, "no training house has two viewpoints %d to %d hops apart", *stage.hops
    )
    return house_inputs


# -------------------------------------------------------------------------------- Generated houses
GENERATED = "generated houses and features (not Matterport3D)"
ROOM_TYPES = 8  # type 0 is the corridor
LANDMARK_TYPES = 80


def generate_nav_graph(rng: Generator, node_count: int) -> NavGraph:
    """Each floor is a corridor with rooms on both sides, on a grid of cells (floor, x, y)."""
    graph: Any = nx.Graph()
    floor_count = min(1 + node_count // 50, 3)
    for floor in range(floor_count):
        extent: Any = {1: 0, -1: 0}  # how far along the corridor each side's rooms reach
        while len(graph) < node_count * (floor + 1) / floor_count:
            side = min(extent, key=extent.get)
            left = extent[side]
            right = extent[side] = left + rng.integers(2, 5)
            rows = range(1, rng.integers(2, 5))
            cells = [(floor, x, side * y) for x in range(left, right) for y in rows]
            graph.add_nodes_from(cells, room=(floor, side, left))
            for edge in combinations(cells, 2):
                length = dist(*edge)
                if length == 1 or (length <= 3 and rng.random() < 0.52):
                    graph.add_edge(*edge)
            corridor = [(floor, x, 0) for x in range(right)]
            graph.add_nodes_from(corridor, room=(floor, 0, 0))
            nx.add_path(graph, corridor)
            graph.add_edge(corridor[left], cells[0])  # the door
        if floor:
            graph.add_edge((floor - 1, 0, 0), (floor, 1, 0))  # the stairs
    xyz = {
        f"n{i}": rng.normal([1.52 * x, 1.52 * y, 3 * floor], [0.5, 0.5, 0.01])
        for i, (floor, x, y) in enumerate(graph)
    }
    return NavGraph(nx.relabel_nodes(graph, dict(zip(graph, xyz))), xyz)


def generate_views(rng: Generator, nav_graph: NavGraph, embeddings: Any) -> Any:
    """A view is its room type's embedding, those of the landmarks that it faces, and noise."""
    rooms = dict(nav_graph.graph.nodes("room")).values()
    type_of = {room: rng.integers(1, ROOM_TYPES) if room[1] else 0 for room in dict.fromkeys(rooms)}
    room_types = np.array([*map(type_of.get, rooms)])
    # A landmark stands near each viewpoint. Each room type draws from 20 of the landmark types.
    landmark_types = (10 * room_types + rng.choice(20, len(rooms))) % LANDMARK_TYPES
    offset = rng.normal(nav_graph.xyz, [1, 1, 0.6]) - nav_graph.xyz[:, None]  # (K, landmarks, 3)
    distance = np.linalg.norm(offset, axis=2)
    is_visible = np.logical_or(
        [[a == b for b in rooms] for a in rooms], nx.to_numpy_array(nav_graph.graph)
    )
    row, column = np.divmod(range(VIEW_COUNT), 12)
    elevation = (row - 1) * VIEW_ANGLE
    horizontal = np.exp(1j * column * VIEW_ANGLE) * np.cos(elevation)  # north + i east
    view_direction = np.c_[horizontal.imag, horizontal.real, np.sin(elevation)]
    alignment = np.exp(4 * (view_direction @ (offset / distance[..., None]).mT - 1))
    weights = alignment * (is_visible * np.exp(-distance / 2))[:, None]  # (K, 36, landmarks)
    views = 0.3 * embeddings[room_types, None] + weights @ embeddings[ROOM_TYPES + landmark_types]
    return rng.normal(views, 0.3).astype("f4")


def make_agent_features(panoramas: list, role: int) -> Iterator:
    """For --views different: add an agent's own noise, and apply its own linear map."""
    rng = default_rng(1 + role)
    linear_map = rng.standard_normal((FEATURE_DIM, FEATURE_DIM))
    for *key, views in panoramas:
        noisy = rng.normal(views + rng.normal(0, 0.22, FEATURE_DIM), 0.75)
        yield *key, (noisy @ linear_map).astype("f4")


def generate_episode(
    rng: Generator, id: int, scan: str, nav_graph: NavGraph, dataset: str
) -> Episode:
    node_counts = range(5, 8) if dataset == "r2r" else range(6, 27)
    routes: list = []
    while not routes:
        start = str(rng.choice(nav_graph.viewpoint_ids))
        paths = nx.single_source_dijkstra_path(nav_graph.graph, start)
        ends = sorted(paths, key=partial(nav_graph.get_distance, start))  # networkx's order varies
        routes = [paths[end] for end in ends if len(paths[end]) in node_counts]
    *route, goal = routes[rng.integers(len(routes))]
    episode = make_episode(id, scan, start, rng.uniform(0, tau), goal)
    if dataset == "r2r":
        return episode
    # Part of a longer game, in which the planner shows the next 5 hops toward a region.
    start, *_, end = [*route[rng.integers(len(route)) :], goal][:6]
    return replace(
        episode, start=start, goal=end, region=(goal, *nav_graph.graph[goal]), scored_end=end
    )


def generate_data(house_count: int, dataset: str, views: str) -> Data:
    rng = default_rng(0)  # the same houses for every seed
    embeddings = rng.standard_normal((ROOM_TYPES + LANDMARK_TYPES, FEATURE_DIM))
    sizes = rng.lognormal(np.log(100), 0.6, house_count).clip(30, 335)
    graphs = {f"generated{i}": generate_nav_graph(rng, int(size)) for i, size in enumerate(sizes)}
    panoramas = [
        (scan, *panorama)
        for scan in graphs
        for panorama in zip(graphs[scan].graph, generate_views(rng, graphs[scan], embeddings))
    ]
    features = [Features(GENERATED, panoramas.__iter__)]
    if views == "different":
        features = [Features(GENERATED, partial(make_agent_features, panoramas, i)) for i in (0, 1)]
    scans = list(graphs)
    unseen_count = ceil(house_count * 11 / 72)  # as in R2R
    training = scans[unseen_count:]
    splits = {"val_seen": training[:unseen_count] * 30, "val_unseen": scans[:unseen_count] * 70}
    ids = count()
    episodes = {
        split: [generate_episode(rng, next(ids), s, graphs[s], dataset) for s in splits[split]]
        for split in splits
    }
    return Data(GENERATED, None, "", graphs, training, episodes, features)


# -------------------------------------------------------------------------------------- Evaluation
def compute_trajectory_metrics(episode: Episode, nav_graph: NavGraph, path: list) -> dict:
    """The official rules of R2R (Anderson et al. 2018) and NDH (Thomason et al. 2020)."""
    distance = nav_graph.get_distance
    length = sum(map(distance, path, path[1:]))
    shortest = distance(path[0], episode.scored_end)
    error = distance(path[-1], episode.scored_end)
    success = 100.0 * (error < 3)
    return {
        "TL": length,
        "NE": error,
        "SR": success,
        "oracle_SR": 100.0 * (distance(episode.scored_end, *path) < 3),
        "SPL": success * (shortest / length if length > shortest else 1),
        "GP": distance(path[0], *episode.region) - distance(path[-1], *episode.region),
    }


def build_submission(trajectories: dict, dataset: str) -> list:
    """R2R scores a path once for each of three instructions, so those share one trajectory."""
    submission = []
    for episode, trajectory in trajectories.items():
        steps = {"trajectory": [[*step, 0.0] for step in zip(*trajectory)]}
        if dataset == "r2r":
            submission += [{"instr_id": f"{format_id(episode.id)}_{i}"} | steps for i in "012"]
        else:
            submission.append({"inst_idx": episode.id} | steps)
    return submission


def format_markdown_table(header: Collection, rows: Collection) -> str:
    cells = [[*map(str, row)] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


@dataclass
class Evaluator:
    """Plays fixed episodes with agents that take their likeliest symbols and actions."""

    agents: Agents
    data: Data
    houses: dict
    settings: Settings  # the agents', or those with another `seed` and `turns`

    def make_game_config(self, start: str = "") -> GameConfig:
        settings = self.settings
        return GameConfig(settings.turns, start or settings.start, settings.dialog)

    @torch.inference_mode()
    def rollout_episodes(
        self, episodes: Collection, config: GameConfig, channel: Channel = INTACT
    ) -> Iterator:
        """Yield the episodes, the EpisodeBatch and the Rollout of each batch."""
        torch.manual_seed(self.settings.seed)
        for scan in get_scans(episodes):
            house = self.houses[scan]
            index = self.data.nav_graphs[scan].viewpoint_to_index
            in_house = [episode for episode in episodes if episode.scan == scan]
            # Eq. 8 encodes this many routes per episode, and their memory limits the batch size.
            route_count = len(index) if config.moving else 1
            batch_count = ceil(len(in_house) / min(128, 28_000 // route_count))
            for first in range(batch_count):
                group = in_house[first::batch_count]
                rows = [(index[each.start], each.heading, index[each.goal]) for each in group]
                batch = EpisodeBatch(
                    *(torch.tensor(c, device=house.views.device) for c in zip(*rows))
                )
                yield group, batch, self.agents.eval().rollout(house, batch, config, channel)

    def evaluate_navigation(
        self,
        episodes: Collection,
        start: str = "",
        channel: Channel = INTACT,
        goal: str = "planner",
    ) -> tuple:
        """Return the mean metrics, and each episode's viewpoints and headings."""
        if goal == "region":
            episodes = [*map(self.data.retarget_to_region, episodes)]
        trajectories = {}
        sums: Any = Counter()
        turn_count = dialog_count = symbol_count = 0
        for group, batch, rollout in self.rollout_episodes(
            episodes, self.make_game_config(start), channel
        ):
            before_arrival = (rollout.nodes == batch.goals[:, None]).cumsum(1) == 0
            for step, mask in zip(rollout.steps, before_arrival.T):
                turn_count += int(mask.sum())
                dialog_count += int(step.dialog_mask[mask].sum())
                for message in filter(None, (step.tourist_message, step.guide_message)):
                    symbol_count += int((message.symbols[mask] < self.settings.vocab).sum())
            for row, episode in enumerate(group):
                nav_graph = self.data.nav_graphs[episode.scan]
                path = [nav_graph.viewpoint_ids[node] for node in rollout.nodes[row].tolist()]
                trajectories[episode] = path, rollout.headings[row].tolist()
                sums.update(compute_trajectory_metrics(episode, nav_graph, path))
        metrics = {name: sums[name] / len(episodes) for name in sums}
        metrics["dialog_frequency"] = 100 * dialog_count / (turn_count or 1)
        metrics["message_length"] = symbol_count / (2 * dialog_count or 1)
        return metrics, trajectories

    def make_localisation_episodes(self, split: str) -> list:
        """Return an episode at each viewpoint of the split's houses."""
        rng = Random(self.settings.seed)
        return [
            make_episode(0, scan, viewpoint, rng.uniform(0, tau), viewpoint)
            for scan in get_scans(self.data.episodes[split])
            for viewpoint in self.data.nav_graphs[scan].graph
        ]

    def evaluate_localisation(self, split: str, turns: int = 1, channel: Channel = INTACT) -> float:
        """Return the percentage of nodes at which the Guide finds a Tourist that stands still."""
        speakers = (TOURIST, GUIDE)[:turns]  # with one turn, a reply would come too late to matter
        config = GameConfig(turns, "unknown", self.settings.dialog, moving=False, speakers=speakers)
        episodes = self.make_localisation_episodes(split)
        correct_count = sum(
            int((rollout.beliefs[:, -1].argmax(1) == batch.starts).sum())
            for _, batch, rollout in self.rollout_episodes(episodes, config, channel)
        )
        return 100 * correct_count / len(episodes)

    def check_turn_count(self, episodes: Collection) -> None:
        """Official routes have up to 6 hops, and those are scored with any number of turns."""
        for episode in episodes:
            graph = self.data.nav_graphs[episode.scan].graph
            hop_count = len(nx.dijkstra_path(graph, episode.start, episode.goal)) - 1
            check_input(
                hop_count <= max(self.settings.turns, 6),
                "a route has %d hops; give --turns of at least the longest route's hop count",
                hop_count,
            )

    def evaluate(
        self, split: str, start: str = "", channel: Channel = INTACT, goal: str = "planner"
    ) -> tuple:
        """Return a split's metrics, and its trajectories."""
        episodes: Any = self.data.episodes.get(split)
        check_input(episodes, "no %s episodes; try the other --split", split)
        self.check_turn_count(episodes)
        metrics, trajectories = self.evaluate_navigation(episodes, start, channel, goal)
        if self.settings.dataset == "cvdn":
            games = {each.game: replace(each, start=each.game_start) for each in episodes}
            adapted, _ = self.evaluate_navigation(games.values(), start, channel, "region")
            metrics["adapted_GP"] = adapted["GP"]
        metrics["localisation"] = self.evaluate_localisation(split, 1, channel)
        return metrics, trajectories

    def format_message(self, symbols: Tensor) -> str:
        indices = symbols[symbols < self.settings.vocab].tolist()
        if self.settings.vocab > 26:
            return " ".join(map(str, indices))
        return "".join(chr(ord("a") + index) for index in indices)

    def narrate(self, episode: Episode) -> str:
        """Return one episode as a table, turn by turn."""
        [(_, batch, rollout)] = self.rollout_episodes([episode], self.make_game_config())
        nodes = rollout.nodes[0].tolist()
        metres = self.data.nav_graphs[episode.scan].distances[nodes, int(batch.goals)].tolist()
        rows = []
        for turn, step in enumerate(rollout.steps, 1):
            tourist_text, guide_text = (
                self.format_message(message.symbols) if message else ""
                for message in (step.tourist_message, step.guide_message)
            )
            node = int(step.node)
            guess = int(rollout.beliefs[0, turn - 1].argmax())
            action = "stays" if nodes[turn] == node else nodes[turn]
            rows.append(
                [turn, node, tourist_text, guess, guide_text, action, round(metres[turn], 1)]
            )
        header = "turn,at node,Tourist says,Guide's guess,Guide says,moves to,metres left"
        title = f"Episode {episode.id} in {episode.scan}, {metres[0]:.1f} m from the goal\n\n"
        return title + format_markdown_table(header.split(","), rows)


# --------------------------------------------------------------------------------- Run directories
VERSION = "0.7.0"
FORMAT = 3  # of metrics.json and checkpoint.pt
SAVE_INTERVAL_SECONDS = 30  # the log is read back from the device only then


def get_model(recipe: object) -> Any:
    """Return the namespace with the recipe's `Settings`, `get_stages`, `Agents` and `SOURCE`."""
    return import_from_suite("improved") if recipe == "improved" else Namespace(**globals())


def hash_source(source: str) -> str:
    """Comments, blank lines and line endings do not count."""
    tokens = generate_tokens(StringIO(source).readline)
    return compute_digest([t.string for t in tokens if t.type not in (COMMENT, NL)])[:10]


SOURCE_FILE = play.__code__.co_filename  # linecache has a notebook cell under this name too
linecache.checkcache()  # a reload must not get the lines from before an edit
# exec() of a string leaves no source, so that code gets a hash that no stored run has.
SOURCE = "".join(linecache.getlines(SOURCE_FILE)) or str(monotonic())
CODE_HASH = hash_source(SOURCE)


def get_run_identity(settings: Settings, data: Data) -> dict:
    """Return the stored values that must be equal for a run to be resumed or reused."""
    return {
        "settings": asdict(settings),
        "digest": data.digest,
        "code": CODE_HASH,
        "model_code": hash_source(get_model(settings.recipe).SOURCE),
    }


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# For `configure`: a string's choices, or a number's minimum and maximum. The default is 0 to 1e9.
ALLOWED_VALUES = {
    "recipe": ("paper", "improved"),
    "preset": PRESETS,
    "dataset": SPLIT_FILES,
    "views": FEATURE_FILES,
    "dialog": STRATEGIES,
    "listener": ("likelihood", "sign"),
    "generated_houses": (2, 1000),
    "turns": (1, 100),
    "vocab": (1, 256),
    "length": (1, 64),
    "layers": (1, 12),
    "width": (8, 1024),
    "pretraining_batch": (2, 5000),
    "navigation_batch": (2, 1000),
    "gradient_stride": (1, 100),
}


def configure(**overrides: Any) -> Settings:
    """Return validated settings: the recipe's defaults, the task's and preset's, then these."""
    model = get_model(overrides.get("recipe"))
    defaults = vars(model.Settings())
    if 0 in map(overrides.get, ["length", "vocab"]):
        overrides.update(dialog="never", length=12, vocab=26)
    for name, value in overrides.items():
        check_input(name in defaults, "%s is not a setting of this recipe", name)
        kind = type(defaults[name])
        allowed = (ALLOWED_VALUES | model.ALLOWED_VALUES).get(name, (0, 1e9))
        is_valid = value in allowed
        if kind is not str:
            is_valid = allowed[0] <= value <= allowed[1] and kind(value) == value
        check_input(is_valid, "%s %s is outside %s", format_flag(name), value, [*allowed])
        overrides[name] = kind(value)  # a checkpoint with a NumPy number would not load
    with wrap_parse_errors("settings", "invalid"):
        settings = model.Settings(**overrides)
        for _ in range(2):  # one derived default may follow from another
            settings = model.Settings(**settings.get_derived_defaults() | overrides)
    return settings


def get_overrides(settings: Settings) -> dict:
    """The inverse of `configure`. It labels every result, so it always has these four keys."""
    defaults = vars(type(settings)) | settings.get_derived_defaults()
    defaults |= dict.fromkeys(["recipe", "preset", "dataset", "seed"])
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}


def run_folder(parent: Any, settings: Settings, data: Data) -> Path:
    """Return the unfinished run of this code, data and settings, or else a new directory."""
    digest = compute_digest(get_run_identity(settings, data))
    for number in count(1):
        path = Path(parent, f"{settings.dataset}-{settings.recipe}-{digest:.8}-{number}")
        if not (path / "metrics.json").exists():
            break
    return path


def lock_directory(directory: Path) -> Any:
    """Return a context manager that holds the lock. A killed process releases it."""
    try:
        return filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{directory} is locked by another process")
    except OSError:  # ENOLCK, on NFS without lockd. filelock itself falls back only on ENOSYS
        return filelock.SoftFileLock(directory / ".lock-pid").acquire(blocking=False)


def save_atomically(path: Path, content: Any) -> None:
    """Write a checkpoint or JSON. A kill or a full disk leaves the old file whole."""
    partial_path = Path(f"{path}.partial")
    try:
        os.makedirs(path.parent, exist_ok=True)
        with open(partial_path, "wb") as file:
            if path.name == "checkpoint.pt":
                torch.save(content, file)
            else:
                file.write(json.dumps(content).encode())
            file.flush()
            os.fsync(file)
        partial_path.replace(path)
    except (OSError, RuntimeError) as error:
        partial_path.unlink(missing_ok=True)
        raise InputError(f"{path}: cannot be written ({error.__context__ or error})")


def load(path: Path) -> dict:
    """Return a run's metrics.json or checkpoint.pt, in the present format."""
    try:
        if path.suffix == ".json":  # noqa: SIM108
            saved = json.loads(path.read_bytes())
        else:
            saved = torch.load(path, "cpu", weights_only=True)
        source_format = saved["format"]
    except Exception:  # torch raises many kinds, some of them a page long
        raise InputError(
            f"{path}: missing, cut off, or not from emnav.py. If it is metrics.json, delete it, "
            "and `train` scores the run again; otherwise use another --out"
        )
    if source_format in (1, 2):
        return import_from_suite("runs.migrations").migrate_run(saved)
    check_input(source_format == FORMAT, "%s: its format needs a later emnav.py", path)
    return saved


def load_matching_run(path: Path, identity: dict) -> dict:
    saved = load(path)
    differences = dict(saved["settings"].items() - identity["settings"].items())
    causes = {"settings": f"settings: {differences}", "digest": "data"}
    for key in identity:
        check_input(
            saved.get(key) == identity[key],
            "%s: choose another --out, since this run has other %s",
            path,
            causes.get(key, "code, from an earlier release or from before an edit"),
        )
    return saved


def train(
    settings: Settings,
    data: Data,
    run: Any,
    device: Any = "cpu",
    cuda_graphs: bool = False,
    callback: Callable = lambda *_: None,
) -> dict:
    """Train into the directory `run`, or resume it, or find it finished. Returns its metrics.

    `callback(evaluator, update_count)` is called after each update.
    """
    run = Path(run)
    checkpoint_path = run / "checkpoint.pt"
    metrics_path = run / "metrics.json"
    submissions = {s: run / f"trajectories_{s}.json" for s in VALIDATION if s in data.episodes}
    identity = get_run_identity(settings, data)
    if all(map(Path.exists, [checkpoint_path, metrics_path, *submissions.values()])):
        return load_matching_run(metrics_path, identity) | {"stored": True}

    model = get_model(settings.recipe)
    whitening = [fit_whitening(data, features) for features in data.features]
    houses = build_houses(data, whitening, device)
    curriculum = [(s, get_house_inputs(s, data, houses)) for s in model.get_stages(settings)]
    torch.manual_seed(settings.seed)
    agents = model.Agents(settings).to(device)
    evaluator = Evaluator(agents, data, houses, settings)
    evaluator.check_turn_count(data.validation)
    metrics: dict = identity | {
        "format": FORMAT,
        "release": VERSION,
        "chosen": get_overrides(settings),
        "data": data.description,
        "device": str(device),
        "parameter_count": sum(map(torch.numel, agents.parameters())),
        "versions": {module.__name__: str(module.__version__) for module in (torch, np, nx)},
        "seconds": 0,
    }
    optimizer = build_optimizer(agents)

    def save_checkpoint() -> None:
        log[:] = tree_map_only(Tensor, Tensor.item, log)  # the new rows are still on the device
        metrics["curves"] = {}
        for row in log:
            check_input(
                isfinite(row["grad_norm"]),
                "non-finite gradient norm at stage={stage}, update={update}; "
                "lower that stage's learning rate".format_map(row),
            )
            accuracy = row.get("move_accuracy", row.get("location_accuracy"))
            metrics["curves"].setdefault(row["stage"], []).append(round(accuracy, 1))
        checkpoint = metrics | {
            "agents": agents.state_dict(),
            "optimizer": optimizer.state_dict()["state"],
            "log": log,
            "whitening": whitening,
            "training_scans": data.training_scans,
            "folder": data.directory and os.path.realpath(data.directory),
            "house_means": {scan: houses[scan].views.mean((1, 2)) for scan in houses},
        }
        # On the CPU, a checkpoint loads on any machine.
        save_atomically(checkpoint_path, tree_map_only(Tensor, Tensor.cpu, checkpoint))
        with open(run / "log.csv", "w", newline="") as file:  # a resumed run writes it again
            writer = csv.DictWriter(file, dict.fromkeys(chain(*log)))
            writer.writeheader()
            writer.writerows(log)

    with lock_directory(run):
        log = []
        if checkpoint_path.exists() or metrics_path.exists():
            saved = load_matching_run(checkpoint_path, identity)
            log_status("Resuming", run)
            agents.load_state_dict(saved["agents"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
            log = saved["log"]
            metrics["seconds"] = saved["seconds"]
        save_checkpoint()

        log_status("Training on {device}: {parameter_count:,} parameters".format_map(metrics))
        total = sum(len(stage.configs) for stage, _ in curriculum)
        updates = run_training_loop(agents, optimizer, curriculum, len(log), cuda_graphs)
        start_time = monotonic() - metrics["seconds"]
        for stage, update, row in tqdm(updates, total=total, initial=len(log), disable=None):
            log.append({"stage": stage, "update": update} | row)
            seconds = monotonic() - start_time
            if seconds > metrics["seconds"] + SAVE_INTERVAL_SECONDS or len(log) == total:
                metrics["seconds"] = seconds
                save_checkpoint()
            callback(evaluator, len(log))

        for split, path in submissions.items():
            scores, trajectories = evaluator.evaluate(split)
            save_atomically(path, build_submission(trajectories, settings.dataset))
            if settings.dataset == "cvdn":
                region, _ = evaluator.evaluate_navigation(trajectories, goal="region")
                scores["region_GP"] = region["GP"]
            if split == "val_unseen":
                scores["last_localisation"] = evaluator.evaluate_localisation(split, settings.turns)
            metrics[split] = scores
        metrics["example"] = evaluator.narrate(data.validation[0])
        save_atomically(metrics_path, metrics)
    return metrics


def open_run(
    run: Any, folder: Any = None, device: Any = "cpu", same_features: bool = False
) -> Evaluator:
    """Load a run's last checkpoint, with its own data or that in the directory `folder`.

    `same_features` declares that new houses have features of the kind that the run trained on.
    """
    saved = load(Path(run, "checkpoint.pt"))
    model = get_model(saved.get("model", saved["settings"]["recipe"]))  # a migration sets "model"
    with wrap_parse_errors(run, "trained by another script; open it with that one"):
        settings = model.Settings(**saved["settings"])
    data = load_data(folder or saved["folder"], settings)
    houses = build_houses(data, saved["whitening"], device)

    if data.digest != saved["digest"]:
        known = saved["house_means"]
        unseen = get_scans(data.episodes.get("val_unseen", []))
        for scan in houses:
            # A house is identified by its mean features, whatever its name.
            means = houses[scan].views.mean((1, 2)).cpu()
            matches = {name for name in known if means.allclose(known[name], atol=1e-3)}
            check_input(matches or scan not in known, "the run had other features for %s", scan)
            check_input(
                # A run that did not store its training houses may have trained on any known one.
                scan not in unseen or matches.isdisjoint(saved.get("training_scans", known)),
                "val_unseen house %s is in the run's training data",
                scan,
            )
            same_features |= bool(matches)
        check_input(
            same_features,
            "no house in --data shows that its features are of the kind that the run trained on "
            "(see `data` in its metrics.json); if they are, give --same-features",
        )

    agents = model.Agents(settings).to(device)
    agents.load_state_dict(saved["agents"])
    data.description += saved.get("label", "")
    if saved.get("code", CODE_HASH) != CODE_HASH:
        data.description += "; TRAINED BY OTHER CODE"
    done_count = len(saved["log"])
    total = sum(len(stage.configs) for stage in model.get_stages(settings))
    if done_count < total:
        data.description += f"; UNFINISHED, after {done_count} of {total} updates"
    return Evaluator(agents, data, houses, settings)


# ------------------------------------------------------------------------------------ Command line
def choose_device(name: str) -> Any:
    """`name` is auto, cpu, cuda or cuda:N."""
    try:
        if name != "cpu" and (name != "auto" or torch.cuda.is_available()):
            # A GPU that is too old is "available" until it computes.
            device = torch.ones(1, device=name.replace("auto", "cuda")).device
            torch.cuda.set_device(device)  # a CUDA graph is captured on the current device
            return device
    except Exception as error:  # torch raises several kinds
        cause, *_ = str(error).splitlines()
        check_input(name == "auto", "--device %s: %s; use --device cpu", name, cause)
        log_status("Using the CPU:", cause)
    return torch.device("cpu")


def format_metrics(splits: dict) -> str:
    columns = splits.values()
    rows = [
        [name, *(f"{each[name]:.2f}" if name in each else "" for each in columns)]
        for name in max(columns, key=len)
    ]
    return format_markdown_table(["", *splits], rows)


def describe_run(settings: Settings, data: Data) -> str:
    """Return the flags that give these settings, and the data's label."""
    flags = " ".join(f"{format_flag(k)} {v}" for k, v in get_overrides(settings).items())
    flags = re.sub(r"--(\S+) False", r"--no-\1", flags)
    return flags.replace(" True", "") + "; " + data.description


def run_command(args: Any) -> tuple:
    """Return the command's result as JSON, and then as paragraphs of text."""
    device = choose_device(args.device)
    settings = configure(**args.overrides)  # for eval, this validates --seed and --turns
    if args.command == "train":
        data = load_data(args.data, settings)
        run = args.out or run_folder("runs", settings, data)
        metrics = train(settings, data, run, device, args.cuda_graphs)
        state = "A stored result, not retrained, in " if "stored" in metrics else "Saved in "
        table = format_metrics({split: metrics[split] for split in VALIDATION if split in metrics})
        return metrics, describe_run(settings, data), state + str(run), table, metrics["example"]

    evaluator = open_run(args.run, args.data, device, args.same_features)
    label = describe_run(evaluator.settings, evaluator.data)
    if args.command == "show":
        episodes = {format_id(each.id): each for each in evaluator.data.validation}
        name = args.episode or next(iter(episodes))
        if name not in episodes:  # an instr_id is a path_id and the index of an instruction
            name = re.sub(r"(\.0)?(_\d+)?$", "", name)
        check_input(name in episodes, "no such validation episode; one is %s", min(episodes))
        dialog = evaluator.narrate(episodes[name])
        return {"run": label, "dialog": dialog}, label, dialog

    settings = evaluator.settings = replace(evaluator.settings, **args.overrides)
    split = args.split
    start = args.start or settings.start
    metrics, trajectories = evaluator.evaluate(split, start, CHANNELS[args.channel], args.goal)
    if path := args.trajectories:
        if path.exists():
            is_submission = re.match(rb'$|.*"trajectory"', path.read_bytes())
            check_input(
                is_submission and not path.match("trajectories_val_*"),
                "%s exists, and --trajectories replaces only a submission that is not a run's own",
                path,
            )
        save_atomically(path, build_submission(trajectories, settings.dataset))
    options = {
        "split": split,
        "start": start,
        "goal": args.goal,
        "channel": args.channel,
        "seed": settings.seed,
        "turns": settings.turns,
        "device": str(device),
    }
    return metrics | options | {"run": label}, label, options, format_metrics({split: metrics})


def parse_args(argv: list) -> Any:
    """The settings that are given as flags are collected in `overrides`."""
    recipe = "improved" if re.search("--recipe[ =]improved", " ".join(argv)) else "paper"
    model = get_model(recipe)
    defaults = asdict(model.Settings())
    # A field's help is its default and comment. Reversed, so that Settings overrides later classes.
    help_texts = dict(reversed(re.findall(r"(\w+): \w+ = (.*)", model.SOURCE.replace("%", "%%"))))

    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.error = partial(check_input, False, "%s, with --recipe " + recipe)  # type: ignore
    commands = parser.add_subparsers(dest="command")
    add = commands.add_parser("train", help="train the agents, then score them").add_argument
    add("--cuda-graphs", action=BooleanOptionalAction)
    for name, default in defaults.items():
        kind = type(default)
        parsing = {"action": BooleanOptionalAction} if kind is bool else {"type": kind}
        add(format_flag(name), help=help_texts.get(name), **parsing)

    add = commands.add_parser("eval", help="score a run, under any start and channel").add_argument
    add("--split", choices=VALIDATION, default="val_unseen")
    add("--start", choices=("known", "unknown", "tracked"), help="default: the dataset's")
    add("--goal", choices=("planner", "region"), default="planner", help="on CVDN")
    add("--channel", choices=CHANNELS, default="intact")
    add("--trajectories", type=Path, help="write an official submission to this file")
    add("--turns", type=int, help="default: the run's")
    add("--seed", type=int, help="for headings and random channels (default: the run's)")

    add = commands.add_parser("show", help="print one dialog, turn by turn").add_argument
    add("--episode", help="R2R's path_id or CVDN's inst_idx")

    for name, command in commands.choices.items():
        command.error = partial(check_input, False)  # type: ignore
        add = command.add_argument
        add("--out" if name == "train" else "run", help="the run directory")
        add("--data", help="a directory with connectivity/, r2r/, cvdn/ and features.tsv")
        add("--same-features", action="store_true", help="new houses have the trained kind")
        add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
        add("--threads", type=int, default=4, help="the maximum number of CPU threads")
        add("--json", action="store_true", help="print the result as one JSON line")
    if not argv or argv[0] not in (*commands.choices, "-h", "--help"):
        argv = ["train", *argv]
    args = parser.parse_args(argv)
    args.overrides = {k: v for k, v in vars(args).items() if k in defaults and v is not None}
    return args


def main(argv: Any = None) -> None:
    with suppress(AttributeError):  # a Windows console cannot show every path; a notebook can
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    thread_count = torch.get_num_threads()
    try:
        args = parse_args([*map(str, sys.argv[1:] if argv is None else argv)])
        torch.set_num_threads(max(1, min(args.threads, thread_count)))
        result, *paragraphs = run_command(args)
        print(json.dumps(result) if args.json else "\n\n".join(map(str, paragraphs)), flush=True)
    except KeyboardInterrupt:
        log_status("emnav: interrupted; the same command resumes")
        sys.exit(130)
    except (InputError, OSError) as error:
        log_status("emnav:", error)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if "memory" not in repr(error).lower():  # torch raises a RuntimeError on a CPU
            raise
        log_status("emnav: out of memory; try smaller batches, fewer --layers or another --device")
        sys.exit(2)
    finally:
        torch.set_num_threads(thread_count)


# A notebook cell is __main__ too, but argv[0] is then the kernel, and the cell only defines names.
if __name__ == "__main__" and Path(SOURCE_FILE).name in sys.argv[0]:
    main()
