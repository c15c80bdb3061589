"""The gridworld paper's conditions, and our ablations."""

from emnav_suite.analysis.statistics import format_millions, median
from emnav_suite.experiments.table import Column, Experiment, Json
from gridworld import PAPER_RECIPE, format_flag


def format_count(values: list[float]) -> str:
    return f"{sum(values):.0f} of {len(values)}"


def format_symbols(values: list[float]) -> str:
    return " ".join(f"{value:.0f}" if value >= 0 else "-" for value in values)


def make_score_column(*keys: str, best: bool = False, shown: bool = True) -> Column:
    return Column(("scores", *keys), 2, best=best, shown=shown)


COLUMNS = {
    "eps-greedy reward": make_score_column("epsilon_greedy", "reward"),
    "best pair's reward": make_score_column("epsilon_greedy", "reward", best=True),
    "best pair's asks": make_score_column("epsilon_greedy", "asks", best=True),
    "eps-greedy return": make_score_column("epsilon_greedy", "return"),
    "optimal": Column(("scores", "optimal"), show=format_count),
    "steps to optimal": Column(
        ("scores", "steps_to_optimal"),
        show=lambda values: f"{format_millions(min(values))} / {format_millions(median(values))}",
    ),
    "return": make_score_column("greedy", "return", shown=False),
    "reward": make_score_column("greedy", "reward", shown=False),
    "reward counting asks": make_score_column("greedy", "reward_with_asks", shown=False),
    "asks": make_score_column("greedy", "asks", shown=False),
    "eps-greedy asks": make_score_column("epsilon_greedy", "asks", shown=False),
    "look-ahead": make_score_column("look_ahead", shown=False),
    "seconds": Column(("seconds",), shown=False),
    "million steps to optimal": make_score_column("million_steps_to_optimal", shown=False),
    "early share of asks": make_score_column("early_share_of_asks", shown=False),
    "share of asks at junctions": make_score_column("protocol", "asks_at_junctions", shown=False),
    "p(optimal action | message, view)": make_score_column("protocol", "optimal_action_probability", shown=False),
}
LEGEND = (
    "Reward, asks and return are from eps-greedy episodes, as the paper's are; ~ is read by eye from its plots. Steps"
    " to optimal are the first pair's / the median."
)

BLIND = {"view": "none"}
MEMORY = {"memory": True}
DEAD_ENDS = {"maze": "deadends"}
ACTIVE = {"channel": "active"}
SILENT = {"channel": "none"}

CONDITIONS: dict[str, Json] = {
    "passive-blind": BLIND,
    "passive": {},
    "passive-memory": MEMORY,
    "deadends": DEAD_ENDS,
    "deadends-memory": DEAD_ENDS | MEMORY,
    "active-blind": ACTIVE | BLIND,
    "active": ACTIVE,
    "active-blind-memory": ACTIVE | BLIND | MEMORY,
    "active-memory": ACTIVE | MEMORY,
    "silent-blind": SILENT | BLIND,
    "silent": SILENT,
    "silent-memory": SILENT | MEMORY,
}
MEAN, BEST, ASKS, RETURN, _, STEPS = list(COLUMNS)[:6]
REPORTED: dict[str, dict[str, object]] = {
    "passive-blind": {MEAN: "~0.74", BEST: "~0.97", STEPS: "~17M"},
    "passive": {MEAN: "~0.81", BEST: "~0.98", STEPS: "~18M"},
    "passive-memory": {MEAN: "~0.85", BEST: "~0.97", STEPS: "~4M"},
    "deadends": {MEAN: "~0.48", BEST: "~0.85"},
    "deadends-memory": {MEAN: "~0.41", BEST: "~0.96", STEPS: "~14M"},
    "active-blind": {BEST: "~0.92", ASKS: 9.76, STEPS: "~9M"},
    "active": {BEST: "~0.96", ASKS: 2.06},
    "active-blind-memory": {ASKS: "~3"},
    "active-memory": {ASKS: "~2"},
    "silent-blind": {RETURN: "~0.02"},
    "silent": {RETURN: 0.25},
    "silent-memory": {BEST: 0.45},
}

# Each departure is undone in a condition that needs it. Random starts act only in mazes larger than the paper's.
ABLATED_IN = (
    dict.fromkeys(PAPER_RECIPE, "deadends")
    | dict.fromkeys(["gamma", "anneal", "ask_cost"], "active-blind")
    | dict.fromkeys(["output_scale", "skip"], "active-blind-memory")
    | {"free_messages": "active-memory", "layer_norm": "passive"}
)
ABLATIONS: dict[str, Json] = {
    f"{ABLATED_IN[name]}-undo-{format_flag(name)[2:]}": CONDITIONS[ABLATED_IN[name]] | {name: value}
    for name, value in PAPER_RECIPE.items()
    if name != "random_starts"
} | {
    # `distinct_words` discourages look-ahead, so these two are the fair test of whether memory brings it.
    "passive-undo-distinct-words": {"distinct_words": 0.0},
    "passive-memory-undo-distinct-words": MEMORY | {"distinct_words": 0.0},
    "active-undo-free-messages": ACTIVE | {"free_messages": False},  # the fair race against a passive listener
    "ask-once": ACTIVE | MEMORY | {"answers": 1},
}


ONE_ASK = ACTIVE | MEMORY | {"one_ask": True}
ONE_ASK_ABLATED = ONE_ASK | DEAD_ENDS | {"seeds": 5}
ONE_ASK_ROWS = {
    "one-ask-tmaze": ONE_ASK,
    "one-ask-deadends": ONE_ASK | DEAD_ENDS,
    "one-ask-fourgoals": ONE_ASK | {"maze": "fourgoals"},
    "one-ask-blind": ONE_ASK | BLIND,
} | {
    f"one-ask-deadends-undo-{format_flag(aid)[2:]}": ONE_ASK_ABLATED | {aid: 0}
    for aid in ("distinct_goals", "imitation", "teacher_forcing")
}
ONE_ASK_COLUMNS = {
    "optimal with one ask": Column(("scores", "one_ask", "optimal"), show=format_count),
    "greedy reward": make_score_column("greedy", "reward"),
    "greedy asks": make_score_column("greedy", "asks"),
} | {f"goal {goal}": Column(("scores", "one_ask", f"goal {goal}"), show=format_symbols) for goal in range(5)}
ONE_ASK_NOTE = (
    "This is our result, not the paper's. Training aids teach this protocol: it does not emerge from the reward alone."
    " Scores are from greedy episodes with no aid. A goal's column has the first symbol that each pair hears for it,"
    " in the order of the pairs; - is none. Goals are numbered in reading order."
)

EXPERIMENTS = {
    "gridworld": Experiment(
        "Gridworld: the paper's conditions",
        COLUMNS,
        CONDITIONS,
        LEGEND,
        "gridworld",
        run_both_recipes=True,
        paper_values=REPORTED,
    )
}
EXTRA_EXPERIMENTS = {
    name: Experiment(title, columns, {row: rows[row] | {"recipe": "improved"} for row in rows}, note, "gridworld")
    for name, title, columns, rows, note in [
        ("gridworld-extras", "Gridworld: extras", COLUMNS, ABLATIONS, LEGEND),
        ("one-ask", "Gridworld: one ask, with our training aids", ONE_ASK_COLUMNS, ONE_ASK_ROWS, ONE_ASK_NOTE),
    ]
}
