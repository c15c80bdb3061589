"""The navigation paper's tables, and ours."""

from functools import partial

import emnav
from emnav_suite.experiments.table import IMPROVED, PAPER, Column, Experiment, Json
from emnav_suite.flags import format_cli_flags

DIGITS = {"TL": 2, "NE": 2, "GP": 2, "region_GP": 2, "adapted_GP": 2}


def make_columns(heading: str, group: str, *keys: str, shown: bool = True) -> dict[str, Column]:
    keys_by_name = {f"{heading} {key.replace('_', ' ')}".strip(): key for key in keys}
    return {name: Column((group, key), DIGITS.get(key, 1), shown=shown) for name, key in keys_by_name.items()}


def zip_values(names: list[str], *values: object) -> dict[str, object]:
    return dict(zip(names, values, strict=True))


def count_default_updates(overrides: Json) -> int:
    """Return the update count of the default run with this recipe and preset."""
    settings = emnav.configure(recipe=overrides["recipe"], preset=overrides["preset"])
    return sum(len(stage.configs) for stage in emnav.get_model(settings.recipe).get_stages(settings))


def scale_update_count(name: str, factor: int, overrides: Json) -> int:
    """Only the paper's recipe, at the quick preset, is lengthened."""
    settings = emnav.configure(**{key: value for key, value in overrides.items() if not callable(value)})
    return getattr(settings, name) * (factor if (settings.recipe, settings.preset) == (PAPER, "quick") else 1)


def lengthen_rows(experiment: Experiment) -> Experiment:
    """Return the table with each row trained to its plateau, which takes too long for the default command."""
    rows = {}
    for row, overrides in experiment.rows.items():
        factor = PLATEAU_FACTORS.get(row, 1)
        rows[row] = overrides | {
            name: partial(scale_update_count, name, factor) for name in STAGE_SETTINGS if factor > 1
        }
    note = experiment.note
    if unlevelled_rows := [row for row in rows if row not in PLATEAU_FACTORS]:
        note += f" Not lengthened, and not known to have levelled: {', '.join(unlevelled_rows)}."
    return experiment._replace(title=f"{experiment.title}, in long runs", rows=rows, note=note)


# By row: the multiple of its updates beyond which doubling gains under 5 points on held-out training houses.
PLATEAU_FACTORS = dict.fromkeys(["R2R", "L=12", "100%", "V=26", "speakers learn", "all three stages"], 1)
PLATEAU_FACTORS["L=6"] = 1
PLATEAU_FACTORS |= dict.fromkeys(["L=0", "no dialog", "V=0"], 1)  # nothing is trained
STAGE_SETTINGS = "localisation_updates", "movement_updates", "navigation_updates"
PATH_METRICS = ("TL", "NE", "SR", "SPL")
PROGRESS_METRICS = ("GP", "region_GP", "adapted_GP")
ONE_TURN = {"localisation, 1 turn": Column(("one-turn", "localisation"))}
FOUR_TURNS = {"localisation, 4 turns": Column(("four-turns", "localisation"))}
UNKNOWN_START = {"SR, start unknown": Column(("unknown-intact", "SR"))}
SUCCESS = make_columns("", "val_unseen", "SR", "SPL")
OUTCOME = ONE_TURN | make_columns("movement", "movement", "SR") | SUCCESS | UNKNOWN_START
BOTH_SPLITS = make_columns("seen", "val_seen", *PATH_METRICS) | make_columns("unseen", "val_unseen", *PATH_METRICS)
BOTH_TASKS = make_columns("movement", "movement", "SR", "SPL", "NE") | make_columns(
    "navigation", "val_unseen", "SR", "SPL", "NE"
)
BOTH_TASKS |= make_columns("movement", "movement", "TL") | make_columns("navigation", "val_unseen", "TL")
BY_CHANNEL = {
    f"{start}, {channel}": Column((f"{start}-{channel}", "SR"))
    for start in ("known", "unknown")
    for channel in emnav.CHANNELS
} | {"known, intact": Column(("val_unseen", "SR"))}
LANGUAGE = {name: Column(("traces", name)) for name in ("SR, 1 to 3 hops", "SR, 5 to 7 hops", "SR, 8 to 10 hops")} | {
    name: Column(("traces", name), 3)
    for name in (
        "raw rho, first message",
        "learned rho, first message",
        "learned rho, last message",
        "learned rho, last history",
        "learned minus raw rho",
    )
}
GROUNDING = {
    "% of variance by cluster": Column(("grounding", "explained")),
    "rho of cluster distances": Column(("grounding", "parallel"), 2),
    "% found from every heading": Column(("grounding", "found")),
}
# The order in which the paper prints its figures.
TABLE_4 = [f"{task} {score}" for task in ("movement", "navigation") for score in PATH_METRICS]
TABLE_3 = [*ONE_TURN, *TABLE_4]

IMPROVED_RECIPE: Json = {"recipe": IMPROVED}
PAPER_RECIPE: Json = {"recipe": PAPER}
NO_DIALOG: Json = {"dialog": "never"}
FROZEN: Json = {"frozen_speakers": True}
DIFFERENT: Json = IMPROVED_RECIPE | {"views": "different"}
HAND_CODED: Json = IMPROVED_RECIPE | {"method": "hand-coded"}

MOVEMENT = "In movement the Guide is told the position every turn; in navigation, only the start."

EXPERIMENTS = {
    "table1": Experiment(
        "Table 1: R2R",
        BOTH_SPLITS,
        {"R2R": {}},
        "The Guide is told the start.",
        run_both_recipes=True,
        paper_values={"R2R": zip_values([*BOTH_SPLITS], 12.57, 1.74, 78, 67, 12.22, 1.69, 77, 65)},
        cited={
            "Seq2Seq (2018)": (11.33, 6.01, 39, "", 8.39, 7.81, 22, ""),
            "EnvDrop (2019)": (11.00, 3.99, 62, 59, 10.70, 5.22, 52, 48),
            "TDSTP (2022)": ("", 2.34, 77, 73, "", 3.22, 70, 63),
            "HAMT (2021)": (11.15, 2.51, 76, 72, 11.46, 3.62, 66, 61),
            "ESceme (2023)": (10.65, 2.57, 76, 73, 10.80, 3.90, 68, 64),
        },
    ),
    "table2": Experiment(
        "Table 2: CVDN",
        make_columns("seen", "val_seen", *PROGRESS_METRICS) | make_columns("unseen", "val_unseen", *PROGRESS_METRICS),
        {"CVDN": {"dataset": "cvdn"}},
        "Goal progress in metres, with the start unknown.",
        run_both_recipes=True,
        paper_values={
            "CVDN": {"seen GP": 7.13, "seen adapted GP": 13.06, "unseen GP": 7.07, "unseen adapted GP": 11.38}
        },
        cited={
            "Seq2Seq (2018)": (5.92, "", "", 2.10, "", ""),
            "MT-RCM+EnvAg (2020)": (5.07, "", "", 4.65, "", ""),
            "HAMT (2021)": (6.91, "", "", 5.12, "", ""),
            "ESceme (2023)": (8.34, "", "", 5.42, "", ""),
            "RMM (2020)": ("", "", 15.0, "", "", 5.6),
        },
    ),
    "table3": Experiment(
        "Table 3: message length",
        ONE_TURN | FOUR_TURNS | make_columns("mean", "val_unseen", "message_length") | BOTH_TASKS,
        {
            "L=0": NO_DIALOG,
            **{f"L={length}": {"length": length} for length in (1, 3, 6, 12)},
            "variable": {"variable_length": True},
        },
        f"{MOVEMENT} The paper does not say after how many turns it localises.",
        run_both_recipes=True,
        paper_values={
            "L=0": zip_values(TABLE_3, 1.16, 21.23, 9.31, 6.62, 2.80, 21.23, 9.31, 6.62, 2.80),
            "L=1": zip_values(TABLE_3, 52.28, 13.05, 1.35, 81.87, 62.22, 18.29, 8.18, 11.62, 5.71),
            "L=3": zip_values(TABLE_3, 64.99, 10.72, 0.05, 99.37, 94.28, 17.01, 5.06, 40.37, 26.07),
            "L=6": zip_values(TABLE_3, 68.86, 10.37, 0.05, 99.50, 93.96, 14.91, 3.44, 56.62, 41.64),
            "L=12": zip_values(TABLE_3, 57.00, 10.63, 0.10, 99.12, 94.17, 12.90, 1.94, 74.75, 61.31),
            "variable": zip_values(TABLE_3, 41.51, 9.71, 1.51, 80.80, 74.70, 14.01, 6.63, 25.37, 16.96)
            | {"mean message length": 20},
        },
    ),
    "table4": Experiment(
        "Table 4: dialog strategy",
        BOTH_TASKS | make_columns("%", "val_unseen", "dialog_frequency"),
        {
            "no dialog": NO_DIALOG,
            "only at the beginning": {"dialog": "beginning"},
            "soft": {"dialog": "soft"},
            "20%": {"dialog": "fifth"},
            "50%": {"dialog": "half"},
            "100%": {},
        },
        "Our frequency counts turns until the Tourist first reaches the goal.",
        run_both_recipes=True,
        paper_values={
            "no dialog": zip_values(TABLE_4, 21.23, 9.31, 6.62, 2.80, 21.23, 9.31, 6.62, 2.80),
            "only at the beginning": zip_values(TABLE_4, 10.79, 6.44, 25.37, 21.13, 9.99, 7.41, 22.62, 19.69),
            "soft": zip_values(TABLE_4, 11.72, 6.89, 28.74, 23.28, 10.95, 7.25, 24.62, 20.20)
            | {"% dialog frequency": 15.22},
            "20%": zip_values(TABLE_4, 14.85, 5.57, 37.25, 27.45, 14.73, 6.05, 37.37, 27.20),
            "50%": zip_values(TABLE_4, 15.26, 3.56, 62.87, 45.64, 16.41, 5.43, 43.25, 28.14),
            "100%": zip_values(TABLE_4, 10.63, 0.10, 99.12, 94.17, 12.9, 1.94, 74.75, 61.31),
        },
    ),
    "vocabulary": Experiment(
        "Figure 3b as a table: vocabulary size",
        ONE_TURN | {name: column._replace(shown=name.endswith("SR")) for name, column in BOTH_TASKS.items()},
        {"V=0": NO_DIALOG} | {f"V={vocab}": {"vocab": vocab} for vocab in (2, 10, 26, 50)},
        "The paper plots these, and prints no figures.",
        run_both_recipes=True,
    ),
    "language": Experiment(
        "Figures 3a and 5 in numbers",
        LANGUAGE,
        {"R2R": {}},
        "SR is the mean of movement and navigation. rho is topographic similarity, by cosine distance.",
        run_both_recipes=True,
        paper_values={"R2R": {"raw rho, first message": "about 0.01"}},
        traced=True,
    ),
    "controls": Experiment(
        "Controls: SR by start and channel",
        BY_CHANNEL,
        {"R2R": {}},
        run_both_recipes=True,
    ),
    "speakers": Experiment(
        "Do the speakers need to learn?",
        make_columns("", "val_unseen", "SR") | GROUNDING,
        {"speakers learn": {}, "frozen speakers": FROZEN},
        "Two measures are Figure 4a's: how much of the messages' variance the clusters of observations explain, and how"
        " well the distances between their centres agree. The last is Figure 6's: the viewpoints that the Guide finds"
        " from all 12 headings.",
        run_both_recipes=True,
    ),
}

JOINT_STAGE_ALONE: Json = {
    "localisation_updates": 0,
    "movement_updates": 0,
    "navigation_updates": count_default_updates,
    "navigation_rate": 1e-3,
}
# The value that undoes each departure of our recipe.
ABLATIONS: Json = {"listener": "sign", "credit": "message", "books": 1, "evidence": 1.0, "linear_updates": 0}
ABLATIONS |= dict.fromkeys(("bayes", "newest_first", "belief_filter", "best_guess", "edge_geometry", "packing"), False)
ABLATIONS |= {"recency": False, "head_scale": 1.0, "causal_history": False, "any_distance": False}
WITHOUT_STAGE_0 = {"linear_updates": 0, "localisation_updates": 158, "movement_updates": 158, "pretraining_rate": 8e-3}
ABLATION_TASKS: dict[str, tuple[Json, list[str]]] = {
    "ours": (
        IMPROVED_RECIPE,
        ["linear_updates", "any_distance", "causal_history", "belief_filter", "recency", "head_scale"],
    ),
    "L=1": (IMPROVED_RECIPE | {"length": 1}, ["books", "belief_filter", "newest_first"]),
    "different views, L=3": (
        DIFFERENT | {"length": 3},
        ["listener", "credit", "evidence", "best_guess", "edge_geometry"],
    ),
    "dialog only at the beginning": (IMPROVED_RECIPE | {"dialog": "beginning"}, ["packing", "bayes"]),
}

# Each undoes one of emnav.py's additions to the paper.
ADDITION_ABLATIONS: list[Json] = [
    {"listener": "sign"},
    {"lr_multipliers": False},
    {"cosine_scores": False},
    {"zero_init": False},
    {"slot_embeddings": False},
    {"position_heads": False},
    {"head_scale": 1.0},
    {"segment_bias": False},
    {"short_pretraining": False, "localisation_updates": 20, "movement_updates": 20},  # at equal turns
    {"any_distance": False},
    {"gradient_stride": 1},
    {"dialog": "half"},  # teacher forcing acts only where one instruction covers several moves
    {"dialog": "half", "teacher_forcing": False},
]
NAVIGATION_SR = make_columns("", "val_unseen", "localisation", "SR", "SPL")

EXTRA_EXPERIMENTS = {
    **{f"{name}-long": lengthen_rows(EXPERIMENTS[name]) for name in ("table3", "table4", "vocabulary")},
    "method": Experiment(
        "The paper's method, varied",
        NAVIGATION_SR,
        {
            "default": PAPER_RECIPE,
            "frozen speakers": PAPER_RECIPE | FROZEN,
            "no joint stage": PAPER_RECIPE | {"navigation_updates": 0},
            **{f"L={length}": PAPER_RECIPE | {"length": length} for length in (1, 3, 6)},
            **{f"dialog {name}": PAPER_RECIPE | {"dialog": name} for name in ("half", "fifth")},
        },
    ),
    "additions": Experiment(
        "Additions to the paper, undone one at a time",
        NAVIGATION_SR,
        {"default": PAPER_RECIPE}
        | {" ".join(format_cli_flags(overrides)): PAPER_RECIPE | overrides for overrides in ADDITION_ABLATIONS},
    ),
    "pretraining": Experiment(
        "Pre-training, at equal updates",
        ONE_TURN | SUCCESS,
        {"all three stages": {}, "the joint stage alone": JOINT_STAGE_ALONE},
        run_both_recipes=True,
    ),
    "sizes": Experiment(
        "The paper's own sizes",
        ONE_TURN | SUCCESS,
        {
            "one layer (quick)": PAPER_RECIPE | {"preset": "quick"},
            "three layers (full)": PAPER_RECIPE | {"preset": "full"},
            "three layers, REINFORCE listeners": PAPER_RECIPE | {"preset": "full", "listener": "sign"},
        },
    ),
    "views": Experiment(
        "Different views: our task, not the paper's",
        OUTCOME,
        {
            f"L={length}, {name}": DIFFERENT | {"length": length} | changes
            for length in (3, 12)
            for name, changes in {
                "learned": {},
                "frozen speakers": FROZEN,
                "hand-coded": HAND_CODED,
                "the paper's estimator": {"credit": "message"},
            }.items()
        },
        "The Tourist and the Guide get different features of the same views, but the same length and slope of a move."
        " The paper's estimator rewards the whole message. The hand-coded channel is fitted on both agents' features"
        " of the training houses, which learning agents never see together.",
    ),
    "departures": Experiment(
        "Departures, undone one at a time",
        ONE_TURN | SUCCESS | UNKNOWN_START,
        {
            f"{task}, {' '.join(format_cli_flags(ablation)) or 'as it is'}": overrides | ablation
            for task, (overrides, departures) in ABLATION_TASKS.items()
            for ablation in [{}, *({name: ABLATIONS[name]} for name in departures)]
        }
        | {"ours, stage 0's updates given to stages 1 and 2": IMPROVED_RECIPE | WITHOUT_STAGE_0},
        "Each is undone in the task where it is expected to matter most.",
    ),
    "stages": Experiment(
        "Stages and transformers, left out",
        OUTCOME,
        {
            "everything": {},
            "no localisation stage": {"localisation_updates": 0},
            "no movement stage": {"movement_updates": 0},
            "no joint stage": {"navigation_updates": 0},
            "no transformer layers": IMPROVED_RECIPE | {"layers": 0},
        },
        "A stage takes its part of stage 0 with it, and the others are not lengthened.",
    ),
    "hand-coded": Experiment(
        "Is a learned language needed?",
        OUTCOME,
        {f"hand-coded, L={length}": HAND_CODED | {"length": length} for length in (1, 3, 12)}
        | {"unlimited": HAND_CODED | {"unlimited": True}},
        "Nothing is trained: a symbol is a bin of a random projection of the speaker's features. The unlimited channel"
        " sends the features themselves.",
    ),
}

FIGURES = Experiment(
    "Figures", {}, {"r2r": {}, "cvdn": {"dataset": "cvdn"}}, run_both_recipes=True, traced=True
)  # as in Tables 1 and 2
SWEEP_COLUMNS = make_columns("seen", "val_seen", "SR") | make_columns(
    "unseen", "val_unseen", "localisation", "SR", "SPL", "GP"
)
