"""Describe where a table or a figure came from, and escape text for markdown and LaTeX."""

import re
from collections.abc import Iterable, Sequence

from emnav_suite.runs.loading import Run
from gridworld import PRESET_STEPS

UNTRAINED = "Untrained agents: this only shows that the code runs."
LATEX_REPLACEMENTS = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "~": r"$\sim$",
    "ρ": r"$\rho$",
}
# pdfLaTeX stops at a character that its encodings lack, and XeLaTeX drops one that its font lacks.
UNICODE_MACRO = r"""% Prints a character, or its code point if this document cannot set it.
\DeclareRobustCommand{\unicodechar}[2]{\ifdefined\Uchar\iffontchar\font"#2 #1\else[U+#2]\fi
  \else\ifcsname u8:\detokenize{#1}\endcsname
    {\ifnum\pdfstrcmp{\encodingdefault}{OT1}=0 \fontencoding{T1}\selectfont\fi#1}\else[U+#2]\fi\fi}"""


def escape_markdown(text: object) -> str:
    """Keep text literal and on one line, even in a table's cell. An underscore within a word is no emphasis."""
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def format_code_span(text: str) -> str:
    """The fence is longer than any run of backticks in `text`."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def escape_latex_character(character: str) -> str:
    if character in "&%$#_{}":
        return "\\" + character
    if character in "[*":  # these would be arguments of the \\ that ends the row before
        return "{" + character + "}"
    if " " <= character <= "~" or character in LATEX_REPLACEMENTS:
        return LATEX_REPLACEMENTS.get(character, character)
    code_point = f"{ord(character):04X}"
    return rf"\unicodechar{{{character}}}{{{code_point}}}" if character.isprintable() else f"U+{code_point}"


def escape_latex(text: str) -> str:
    """The result may need UNICODE_MACRO."""
    return "".join(map(escape_latex_character, " ".join(text.split()))).replace("--", "-{}-")


def join_unique(values: Iterable[object]) -> str:
    return " or ".join(dict.fromkeys(map(str, values)))


def is_subset(data_label: str) -> bool:
    """labels.py counts a subset in parentheses after the houses."""
    return " houses (" in data_label.split(",")[0]


def is_untrained(runs: Iterable[Run]) -> bool:
    """A gridworld run that was given its steps is judged by them, whatever its preset."""
    return any(
        run.settings["steps"] <= PRESET_STEPS["smoke"]
        if "steps" in run.spec.overrides
        else run.settings["preset"] == "smoke"
        for run in runs
    )


def describe_runs(runs: Sequence[Run]) -> str:
    """The recipe, the data and features, the sizes, and the code if it is not today's."""
    sentences = [
        "Recipe: " + join_unique(run.spec.script.name if run.spec.script else run.settings["recipe"] for run in runs)
    ]
    if runs[0].spec.paper.uses_houses:
        sentences.append(join_unique(f"{run.settings['dataset'].upper()}, {run.data_label}" for run in runs))
    template = "Preset {preset}: " + runs[0].spec.paper.size_template
    sentences.append(join_unique(template.format_map(run.settings) for run in runs))
    if provenances := sorted({run.provenance for run in runs} - {""}):
        sentences.append(f"Has runs from {' and '.join(provenances)}, not known to match today's method")
    return ". ".join(sentences) + "."


def format_footnote(runs: Sequence[Run]) -> str:
    warning = f"**{UNTRAINED}** " if is_untrained(runs) else ""
    return warning + escape_markdown(describe_runs(runs))
