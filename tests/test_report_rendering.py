"""Schema conformance of the results, and escaping of view and method names in every renderer."""

import csv
import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.methods import answer
from xnli_tta.evaluation.schema import AverageResults, EvaluationResults, LanguageResults
from xnli_tta.report.page import format_page
from xnli_tta.report.results import summarise
from xnli_tta.report.table import build_text_rows, write_tables
from xnli_tta.report.wandb_charts import log_results

VIEW_NAMES = ["without accents", "alone original", "replayed 0.3", "items", "<b>a_b&c</b>"]


def compute_results(view_name="en"):
    scores = write_score_table(simulate_table(90, languages=["sw"]).replace({"view": {"en": view_name}}))
    return summarise(scores, answer(scores))


def test_results_have_the_keys_of_their_schema():
    results = compute_results()
    assert set(results) == EvaluationResults.__required_keys__
    assert set(results["average"]) == AverageResults.__required_keys__ | AverageResults.__optional_keys__
    assert set(results["languages"]["sw"]) == LanguageResults.__required_keys__ | LanguageResults.__optional_keys__
    assert json.loads(json.dumps(results)) == results


@pytest.mark.parametrize("view_name", VIEW_NAMES)
def test_view_name_does_not_affect_table_values(view_name):
    expected_header, *expected_rows = build_text_rows(compute_results())
    header, *rows = build_text_rows(compute_results(view_name))
    assert header == [view_name if column_name == "en" else column_name for column_name in expected_header]
    assert rows == expected_rows


def test_view_name_is_escaped_in_every_format():
    results = compute_results("<b>a_b&c</b>")
    write_tables(Path(), build_text_rows(results))
    assert "<b>a_b&c</b>" in next(csv.reader(Path("table.csv").read_text().splitlines()))
    assert r"\<b\>a\_b\&c\</b\>" in Path("table.md").read_text()
    assert r"\textless{}b\textgreater{}a\_b\&c" in Path("table.tex").read_text()
    page_html = format_page(results)
    assert "&lt;b&gt;a_b&amp;c" in page_html
    assert "<b>a_b" not in page_html


def test_wandb_receives_view_name():
    results = compute_results("name_swap")
    run = Mock(summary={})
    log_results(run, results)
    assert "name_swap" in run.log.call_args.args[0]["test/results"].columns
    assert run.summary["test/sw/name_swap"] == results["languages"]["sw"]["accuracy"]["name_swap"]


def test_user_default_method_is_reported_without_gain_split():
    method_reference = "example_methods:WeightByAccuracy"
    scores = write_score_table(
        simulate_table(90, languages=["sw"]), methods={"my_vote": method_reference}, method="my_vote"
    )
    results = summarise(scores, answer(scores))
    assert results["summary"][0].startswith("my_vote averages")
    assert results["average"]["calibration_gain"] is None
    assert f"The method my_vote is {method_reference}." in results["notes"]
    assert "|methods:" in results["signature"]
    assert 'title="sw, my_vote: ' in format_page(results)
