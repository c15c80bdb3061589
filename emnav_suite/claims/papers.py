"""Each claim of both papers, with its criteria. Fix these before a run, never after it."""

from itertools import pairwise

from emnav_suite.claims.verdict import Cell, Claim, Criterion
from emnav_suite.experiments.table import get_null_measure

# The margins: the least effect that would be worth a claim.
POINTS = 5
RHO = 0.02
MILLION_STEPS = 3  # a tenth of a run

LENGTH = "table3-long"
DIALOG = "table4-long"
VOCABULARY = "vocabulary-long"
SR = "navigation SR"


def compare_rows(table: str, measure: str, *rows: str) -> list[Cell]:
    return [Cell(table, row, measure) for row in rows]


def compare_measures(table: str, row: str, *measures: str) -> list[Cell]:
    return [Cell(table, row, measure) for measure in measures]


def subtract_null(table: str, row: str, measure: str) -> list[Cell]:
    """For a measure on which untrained agents score too."""
    return compare_measures(table, row, measure, get_null_measure(measure))


def require_order(table: str, rows: dict[str, float], margin: float) -> list[Criterion]:
    """`rows` has each row's SR in the paper, in rising order."""
    return [
        Criterion(
            f"SR in row {high} minus SR in row {low}",
            compare_rows(table, SR, high, low),
            margin,
            f"{rows[high] - rows[low]:.1f}",
        )
        for low, high in pairwise(rows)
    ]


def compare_language(subject: str, *measures: str, margin: float = RHO) -> list[Criterion]:
    return [Criterion(subject, compare_measures("language", "R2R", *measures), margin)]


def compare_pairs(subject: str, measure: str, rows: str, bound: float, reported: str = "") -> Criterion:
    """`rows` is one gridworld row, or two with a space between them."""
    return Criterion(subject, compare_rows("gridworld", measure, *rows.split()), bound, reported)


def require_success(row: str) -> Criterion:
    """Untrained pairs say little too, so a claim about a protocol also needs the task solved."""
    return compare_pairs("The share of episodes that reach the goal", "eps-greedy return", row, 0.9)


def make_upper_bound(criterion: Criterion) -> Criterion:
    return criterion._replace(is_upper_bound=True)


NAVIGATION = [
    Claim("The agents learn to navigate unseen houses", require_order(LENGTH, {"L=0": 6.62, "L=12": 74.75}, POINTS)),
    Claim(
        "Pre-training helps",
        [
            Criterion(
                "SR minus SR after as many updates of the joint stage alone",
                compare_rows("pretraining", "SR", "all three stages", "the joint stage alone"),
                POINTS,
            )
        ],
    ),
    Claim(
        "On CVDN, unseen houses score as well as seen ones",
        [
            Criterion(
                "GP in unseen houses minus GP in seen ones, in metres,",
                compare_measures("table2", "CVDN", "unseen GP", "seen GP"),
                -0.5,
                "-0.06",
            ),
            Criterion("GP in unseen houses", compare_measures("table2", "CVDN", "unseen GP"), 3.5, "7.07"),
        ],
    ),
    # The margin of an order is half of the paper's smallest step.
    Claim(
        "SR rises from L=0 to L=6", require_order(LENGTH, {"L=0": 6.62, "L=1": 11.62, "L=3": 40.37, "L=6": 56.62}, 2.5)
    ),
    Claim(
        "12 symbols localise worse than 6",
        [
            Criterion(
                "Localisation at L=6 minus that at L=12",
                compare_rows(LENGTH, "localisation, 1 turn", "L=6", "L=12"),
                POINTS,
                "11.9",
            )
        ],
    ),
    Claim(
        "Variable messages grow to the limit",
        [Criterion("The mean length, of 20,", compare_rows(LENGTH, "mean message length", "variable"), 19, "20")],
    ),
    Claim("More dialog helps", require_order(DIALOG, {"20%": 37.37, "100%": 74.75}, POINTS)),
    Claim(
        "The dialog strategies rank as in Table 4",
        require_order(
            DIALOG,
            {
                "no dialog": 6.62,
                "only at the beginning": 22.62,
                "soft": 24.62,
                "20%": 37.37,
                "50%": 43.25,
                "100%": 74.75,
            },
            1,
        ),
    ),
    Claim(
        "A larger vocabulary does not help",
        [
            make_upper_bound(
                Criterion("SR at V=50 minus SR at V=10", compare_rows(VOCABULARY, SR, "V=50", "V=10"), POINTS)
            ),
            Criterion("SR at V=10 minus SR at V=0", compare_rows(VOCABULARY, SR, "V=10", "V=0"), POINTS),
        ],
    ),
    # Up to 3 hops from its goal, a Tourist often succeeds by standing still.
    Claim(
        "More hops hurt",
        compare_language("SR at 5 to 7 hops minus SR at 8 to 10", "SR, 5 to 7 hops", "SR, 8 to 10 hops", margin=POINTS),
    ),
    Claim(
        "Messages are grounded in observations",
        [
            Criterion(
                "Training's gain in the % of message variance that Figure 4's clusters explain",
                subtract_null("speakers", "speakers learn", "% of variance by cluster"),
                2,
            ),
            Criterion(
                "The % of viewpoints that the Guide finds from all of Figure 6's headings",
                compare_measures("speakers", "speakers learn", "% found from every heading"),
                POINTS,
            ),
        ],
    ),
    Claim(
        "Topographic similarity is near 0.01 on raw features",
        obstacle="It needs the paper's pixels and ResNet features.",
    ),
    Claim(
        "Topographic similarity is higher on learned features",
        [
            Criterion(
                "Training's gain in ρ on learned features minus ρ on raw ones",
                subtract_null("language", "R2R", "learned minus raw rho"),
                RHO,
            )
        ],
    ),
    Claim(
        "Topographic similarity rises by turn for histories",
        compare_language("ρ at turn 10 minus ρ at turn 1", "learned rho, last history", "learned rho, first message"),
    ),
    Claim(
        "Topographic similarity falls by turn for single messages",
        compare_language("ρ at turn 1 minus ρ at turn 10", "learned rho, first message", "learned rho, last message"),
    ),
]

ASKS = "eps-greedy asks"
STEPS = "million steps to optimal"
GRIDWORLD = [
    Claim(
        "Communication is required",
        [
            require_success("passive"),
            make_upper_bound(compare_pairs("That share with no channel", "eps-greedy return", "silent", 0.5, "0.25")),
        ],
    ),
    Claim(
        "The best pairs' messages are unambiguous and just in time",
        [
            require_success("passive"),
            compare_pairs(
                "The mean probability of the optimal action, given the symbol and the view,",
                "p(optimal action | message, view)",
                "passive",
                0.9,
            ),
            make_upper_bound(compare_pairs("The look-ahead, of at most 2.5 moves,", "look-ahead", "passive", 1.25)),
        ],
    ),
    Claim(
        "Memory speeds learning",
        [
            compare_pairs(
                "The time to the optimum that memory saves, in millions of steps,",
                STEPS,
                "passive passive-memory",
                MILLION_STEPS,
                "~14",
            )
        ],
    ),
    Claim(
        "Memory brings look-ahead messages",
        [compare_pairs("The look-ahead that memory adds, in moves,", "look-ahead", "passive-memory passive", 0.5)],
    ),
    Claim(
        "Memory is needed for the shortest paths in dead-ends",
        [compare_pairs("The reward that memory adds", "eps-greedy reward", "deadends-memory deadends", 0.05, "~0.11")],
    ),
    Claim(
        "Active listeners come to ask sparsely",
        [
            require_success("active"),
            make_upper_bound(compare_pairs("The number of asks in a walk of 9 moves", ASKS, "active", 4.5, "2.06")),
        ],
    ),
    Claim(
        "A blind listener asks at every step",
        [
            require_success("active-blind"),
            compare_pairs("The number of asks in a walk of 9 moves", ASKS, "active-blind", 8, "9.76"),
        ],
    ),
    Claim(
        "Asks fall over training",
        [
            compare_pairs(
                "The first fifth's share of the asks per episode in the first and last fifths",
                "early share of asks",
                "active",
                0.6,
            )
        ],
    ),
    Claim(
        "Active listeners learn faster than passive ones",
        [
            compare_pairs(
                "The time to the optimum that asking saves, in millions of steps,",
                STEPS,
                "passive active",
                MILLION_STEPS,
            )
        ],
    ),
    Claim(
        "Active listeners ask just in time, even with memory",
        [compare_pairs("The share of asks at junctions", "share of asks at junctions", "active-memory", 0.5)],
    ),
    Claim(
        "With memory, the best pairs do not get down to one ask",
        [require_success("active-memory"), compare_pairs("The number of asks", ASKS, "active-memory", 1.5, "~2")],
    ),
]
CLAIMS = NAVIGATION + GRIDWORLD
CELLS = [cell for claim in CLAIMS for each in claim.criteria for cell in (*each.cells, *each.null.cells)]
