"""A user's text stays text in markdown and LaTeX."""

import shutil
import subprocess

import pytest

from emnav_suite.report.markup import Block, format_latex
from emnav_suite.report.text import escape_latex, escape_markdown

NAMES = ["a`b``c?`", "迷路_一", "лабиринт", "Łódź ą þ «é»", "🙂\x07", "*[x] <y> \\z{ }$&#^~|% --'\""]


def test_escape_latex_keeps_commands_literal():
    assert escape_latex("\\input{a_b} 5% & --x`\n") == r"\textbackslash{}input\{a\_b\} 5\% \& -{}-x\textasciigrave{}"


def test_escape_markdown_keeps_emphasis_literal():
    assert escape_markdown("_my_idea_ a__b |*x*\n[y]") == r"\_my_idea\_ a\_\_b \|\*x\* \[y\]"


def test_block_escapes_headings_and_row_labels():
    lines = Block(["", "a|b"], [["c|d", "1 [0, 2]"]], ["<e>"]).format_markdown().splitlines()
    assert [line.replace(r"\|", "").count("|") for line in lines] == [3] * 4
    assert r"*\<e\>*" in lines[2]


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
def test_latex_table_compiles_with_any_names(engine, tmp_path):
    if not shutil.which(engine):
        pytest.skip(f"{engine} is not installed")
    blocks = [Block(["", *NAMES], [[name, *NAMES] for name in NAMES]), Block(["", "x"], [["y", *NAMES]], NAMES)]
    (tmp_path / "table.tex").write_text(format_latex("Names", " ".join(NAMES), blocks), encoding="utf-8")
    body = r"\listoftables\input{table}\input{table}"
    document = rf"\documentclass{{article}}\usepackage{{booktabs, adjustbox}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    for _ in range(2):  # the second pass reads the captions back
        argv = [engine, "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        process = subprocess.run(argv, cwd=tmp_path, capture_output=True, errors="replace")
        assert process.returncode == 0, process.stdout[-1000:]
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")
