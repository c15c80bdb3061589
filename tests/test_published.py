"""The published scores, the docs that are generated from them, and the `publish` command."""

import re
import shutil
from dataclasses import asdict

import pytest
from cli_helpers import capture_cli_error
from suite_helpers import ROOT, parse_table, write_seeds

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.report.published import DOCS, PAGES, refresh_page
from emnav_suite.report.scores import Score, Scores, read_scores
from emnav_suite.report.tables import Table

SCORES = read_scores(DOCS / "results.csv")
REAL_DATA = "Matterport3D houses, caption features"


@pytest.fixture
def docs_copy(tmp_path):
    (tmp_path / "README.md").write_text("")
    return shutil.copytree(DOCS, tmp_path / "docs")


def write_default_run(source_run, directory, recipe, data):
    settings = asdict(emnav.configure(recipe=recipe))
    write_seeds(source_run, directory, [12.5], data=data, chosen={"recipe": recipe}, settings=settings)
    return directory


@pytest.mark.parametrize("page", PAGES)
def test_docs_tables_match_the_published_scores(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert refresh_page(text, SCORES) == text
    assert refresh_page(text, Scores(score._replace(value=score.value + 1) for score in SCORES.all)) != text


def test_published_scores_belong_to_tables_and_come_from_the_present_scripts():
    assert all(s.row in EXPERIMENTS[s.table].rows and s.measure in EXPERIMENTS[s.table].all_columns for s in SCORES.all)
    assert len({score[:5] for score in SCORES.all}) == len(SCORES.all)
    current = [score for score in SCORES.all if not score.is_outdated and score.recipe == "paper"]
    assert {score.code for score in current} <= {emnav.CODE_HASH, gridworld.CODE_HASH}


def test_scores_round_trip_through_a_spreadsheet_file(tmp_path):
    path = tmp_path / "results.csv"
    SCORES.write(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_scores(path).all == SCORES.all


def test_version_is_the_same_in_every_file():
    texts = [(ROOT / name).read_text(encoding="utf-8") for name in ("pyproject.toml", "CITATION.cff", "CHANGELOG.md")]
    versions = [re.search(r'^(?:version = "|version: |## )([\d.]+)', text, re.M)[1] for text in texts]
    assert {*versions, gridworld.VERSION} == {emnav.VERSION}


@pytest.mark.parametrize("data", [emnav.GENERATED, "Matterport3D houses (5 of 72), caption features"])
def test_publish_refuses_anything_but_all_real_houses(data, stored_r2r_run, docs_copy, tmp_path, capsys):
    results = write_default_run(stored_r2r_run, tmp_path / "results", "improved", data)
    assert "real houses" in capture_cli_error(capsys, main, "publish", "--out", results, "--docs", docs_copy)


@pytest.mark.parametrize(("code", "expected"), [(emnav.CODE_HASH, {0: 12.5, 1: 2.0}), ("0123456789", {0: 12.5})])
def test_publish_keeps_other_seeds_only_of_the_same_code(code, expected, stored_r2r_run, docs_copy, tmp_path):
    rows = [("table1", "R2R", "unseen SR"), ("table3-long", "L=12", "navigation SR")]
    before = Scores(
        Score(table, row, "paper", seed, measure, 2.0, "quick", REAL_DATA, code, "", emnav.VERSION)
        for table, row, measure in rows
        for seed in (0, 1)
    )
    before.write(docs_copy / "results.csv")
    results = tmp_path / "results"
    settings = asdict(emnav.configure())
    write_seeds(
        stored_r2r_run, results, [12.5], data=REAL_DATA, chosen={}, settings=settings, model_code=emnav.CODE_HASH
    )
    assert main(["publish", "--out", results, "--docs", docs_copy, "--only", "table1"]) == 0
    after = read_scores(docs_copy / "results.csv")
    assert after.get_values(*rows[0], "paper") == expected
    assert after.get_values(*rows[1], "paper") == {0: 2.0, 1: 2.0}
    assert (docs_copy / "results.md").read_bytes() != (DOCS / "results.md").read_bytes()


@pytest.mark.parametrize(("release", "expected"), [(emnav.VERSION, "50.0"), ("0.4.0", "50.0 †")])
def test_table_marks_a_published_score_of_an_earlier_release(release, expected):
    score = Score("table1", "R2R", "paper", 0, "unseen SR", 50, "quick", REAL_DATA, "0123456789", "", release)
    text = Table("table1", EXPERIMENTS["table1"], Scores([score])).format_markdown()
    assert parse_table(text, "Table 1")["unseen SR", "reproduced"] == expected
    assert ("earlier release" in text) == ("†" in expected)
