"""Format a block of cells as markdown or LaTeX."""

from typing import NamedTuple

import emnav
from emnav_suite.report.text import UNICODE_MACRO, escape_latex, escape_markdown

MAX_UNWRAPPED_WIDTH = 32


class Block(NamedTuple):
    """A table that fits a page. The headings and the first column may hold a user's text."""

    headings: list[str]
    rows: list[list[str]]
    subheadings: list[str] = []  # repeated under each heading but the first

    def format_markdown(self) -> str:
        header = list(map(escape_markdown, self.headings))
        rows = [[escape_markdown(label), *cells] for label, *cells in self.rows]
        if self.subheadings:
            rows.insert(0, ["", *(f"*{escape_markdown(text)}*" for _ in header[1:] for text in self.subheadings)])
            header[1:] = [cell for heading in header[1:] for cell in [heading] + [""] * (len(self.subheadings) - 1)]
        return emnav.format_markdown_table(header, rows)

    def format_tabular(self) -> str:
        first, *headings = map(escape_latex, self.headings)
        header = [[first, *headings]]
        if self.subheadings:
            header = [
                [first, *(rf"\multicolumn{{{len(self.subheadings)}}}{{c}}{{{heading}}}" for heading in headings)],
                ["", *map(escape_latex, self.subheadings * len(headings))],
            ]
        lines = [" & ".join(row) + r" \\" for row in (*header, *(map(escape_latex, row) for row in self.rows))]
        lines.insert(len(header), r"\midrule")
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        layout = "".join("p{4cm}" if w > MAX_UNWRAPPED_WIDTH else "r" if i else "l" for i, w in enumerate(widths))
        opening = [
            r"\adjustbox{max totalsize={\linewidth}{0.85\textheight}}{",
            rf"\begin{{tabular}}{{{layout}}}",
            r"\toprule",
        ]
        return "\n".join([*opening, *lines, r"\bottomrule", r"\end{tabular}}"])


def format_latex(title: str, notes: str, blocks: list[Block]) -> str:
    """Only `title` goes to the list of tables, where UNICODE_MACRO is not defined."""
    caption = f"{title} {notes}" if title.endswith("?") else f"{title}. {notes}"
    tabulars = "\n\\par\\medskip\n".join(block.format_tabular() for block in blocks)
    body = f"\\caption[{escape_latex(title)}]{{{escape_latex(caption)}}}\n{tabulars}"
    if r"\unicodechar" in body:
        body = f"{UNICODE_MACRO}\n{body}"
    return (
        f"% Needs \\usepackage{{booktabs, adjustbox}}\n\\begin{{table}}\n\\centering\\small\n{body}\n\\end{{table}}\n"
    )
