"""The output of `predict` in each format, without a model."""

import csv
import io
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.data.examples import read_examples
from xnli_tta.data.formats import rows as row_formats
from xnli_tta.data.formats.cells import format_json
from xnli_tta.data.formats.formulas import escape_formula
from xnli_tta.data.formats.writing import write_rows
from xnli_tta.data.sources import Source
from xnli_tta.errors import InputError
from xnli_tta.inference.predictions import STATUSES
from xnli_tta.options import DataOptions
from xnli_tta.predicting.output import Predictions, deduplicate_names, require_column_capacity, write_predictions

CELL_STRATEGY = st.text(st.sampled_from("a1é \t\r\n\xa0\x1c\u2028\"',;=+-@(."), max_size=6)


def write_output(input_name, output_name, **data_options):
    """Write predictions whose `p_yes` is the input row number divided by 1000, and return the output path."""
    source = Source.parse(input_name, "test")
    options = DataOptions(language="en", **data_options)
    examples = read_examples(source, options, labelled=False)
    p_yes = examples.index.to_numpy() / 1000
    probabilities = np.stack([1 - p_yes, p_yes], axis=1).astype(np.float32)
    statuses = np.full(len(examples), list(STATUSES).index("ok"), np.int8)
    output_path = Path(output_name)
    write_predictions(
        Predictions(examples, ["no", "yes"], probabilities, statuses), source, options, output_path, output_path
    )
    return output_path


def read_strict_json_lines(path):
    lines = path.read_text().splitlines()
    return [json.loads(line, parse_float=Decimal, parse_constant=pytest.fail) for line in lines]


@given(
    rows=st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=5),
    suffix=st.sampled_from([".csv", ".tsv"]),
)
def test_delimited_output_matches_the_csv_module(rows, suffix):
    write_rows(Path("output"), suffix, rows[0], rows[1:])
    expected = io.StringIO()
    writer = csv.writer(expected, delimiter="," if suffix == ".csv" else "\t")
    writer.writerows(map(escape_formula, row) for row in rows)
    assert Path("output").read_bytes() == expected.getvalue().encode("utf-8-sig")


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | CELL_STRATEGY,
        lambda children: st.lists(children) | st.dictionaries(CELL_STRATEGY, children),
    )
)
def test_format_json_matches_the_json_module(value):
    assert format_json([value, float("nan")]) == json.dumps([value, None], ensure_ascii=False)


def test_parquet_rows_stay_aligned_across_batches_and_filters(monkeypatch):
    monkeypatch.setattr(row_formats, "ROW_BATCH_SIZE", 4)
    table = pa.table(
        {
            "text": [f"text {index}" for index in range(1, 21)],
            "language": ["fr"] * 5 + ["de"] * 9 + ["fr"] * 6,
            "category_code": pa.array(list("ab" * 10)).dictionary_encode(),
            "vector": pa.array([[index, 0.1] for index in range(20)], pa.list_(pa.float32())),
            "time": pa.array(range(20), pa.timestamp("ns", "UTC")),
        }
    )
    pq.write_table(table, "input.parquet")
    actual = pq.read_table(write_output("input.parquet", "output.parquet", languages="fr", limit=8))
    row_indices = [0, 1, 2, 3, 4, 14, 15, 16]
    assert actual.select(table.column_names).schema == table.schema
    assert actual.select(table.column_names).to_pylist() == table.take(row_indices).to_pylist()
    assert actual["p_yes"].to_pylist() == [(index + 1) / 1000 for index in row_indices]


def test_non_finite_floats_are_null_in_jsonl():
    values = [float("nan"), float("inf"), -float("inf"), 1.0]
    pq.write_table(pa.table({"text": list("abcd"), "x": values, "xs": [[value] for value in values]}), "input.parquet")
    records = read_strict_json_lines(write_output("input.parquet", "output.jsonl"))
    assert [(record["x"], record["xs"]) for record in records] == [(None, [None])] * 3 + [(1, [1])]
    assert str(records[3]["x"]) == "1.0"


def test_long_decimals_keep_their_digits_in_every_format():
    amount = "0.12345678901234567890123"
    Path("input.jsonl").write_text(f'{{"text": "a", "amount": {amount}, "nested": [{amount}], "price": 1.50}}')
    [record] = read_strict_json_lines(write_output("input.jsonl", "output.jsonl"))
    assert (record["amount"], record["nested"], str(record["price"])) == (Decimal(amount), [Decimal(amount)], "1.50")
    assert f"a,{amount},[{amount}],1.50," in write_output("input.jsonl", "output.csv").read_text()
    [record] = pq.read_table(write_output("input.jsonl", "output.parquet")).to_pylist()
    assert (record["amount"], record["price"]) == (amount, 1.5)
    sheet = openpyxl.load_workbook(write_output("input.jsonl", "output.xlsx")).active
    assert (sheet["B2"].value, sheet["D2"].value) == (amount, 1.5)


def test_large_integers_among_floats_keep_their_digits_in_parquet():
    Path("input.jsonl").write_text(
        f'{{"text": "a", "x": {2**60 + 1}, "n": {2**60}}}\n{{"text": "b", "x": 0.5, "n": 1}}'
    )
    actual = pq.read_table(write_output("input.jsonl", "output.parquet"), columns=["x", "n"]).to_pydict()
    assert actual == {"x": [str(2**60 + 1), "0.5"], "n": [2**60, 1]}


def test_directory_output_has_the_union_of_columns():
    Path("input").mkdir()
    Path("input/a.csv").write_text("text,note\none,x\n")
    Path("input/b.csv").write_text("extra,text\ny,two\n")
    records = read_strict_json_lines(write_output("input", "output.jsonl"))
    assert [list(record.values())[:3] for record in records] == [["one", "x", None], ["two", None, "y"]]


def test_csv_output_round_trips_texts():
    texts = ["=1+1 is two", "- a list item", "'=quoted", "'-5", "@bob (hi)", "'tis", "-5"]
    pq.write_table(pa.table({"text": texts}), "input.parquet")
    write_output("input.parquet", "first.csv")
    assert read_examples("first.csv", DataOptions(language="en"), labelled=False)["text"].tolist() == texts
    write_output("first.csv", "second.csv")
    assert pq.read_table(write_output("second.csv", "third.parquet"))["text"].to_pylist() == texts


def test_xlsx_rejects_columns_over_the_sheet_limit():
    with pytest.raises(InputError, match="at most 16,384 columns, and the output has 16,385"):
        write_rows(Path("output"), ".xlsx", list(map(str, range(16_385))), [])


def test_duplicate_names_get_the_lowest_unused_suffix():
    assert deduplicate_names(["a", "a_2", "a", "a", "b"]) == ["a", "a_2", "a_3", "a_4", "b"]


def test_xlsx_column_limit_is_checked_before_scoring():
    Path("wide.jsonl").write_text(json.dumps({"text": "a"} | {f"c{index}": 0 for index in range(16_379)}))
    source = Source.parse("wide.jsonl", "test")
    require_column_capacity(source, DataOptions(), 2, Path("output.xlsx"))
    with pytest.raises(InputError, match="the output has 16,385"):
        require_column_capacity(source, DataOptions(), 3, Path("output.xlsx"))
