"""File formats, header detection, quoting and column mapping."""

import csv
import gzip
import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.data.examples import get_texts, read_examples
from xnli_tta.data.languages import find_language
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions

ROWS = [
    {"id": "007", "language": "fr", "premise": 'Il a dit "oui", hier', "hypothesis": "N/A", "label": "neutral"},
    {"id": "1e3", "language": "no", "premise": "Ja; nei", "hypothesis": "null", "label": "entailment"},
    {"id": "007", "language": "fr", "premise": '"Été"', "hypothesis": "None", "label": "contradiction"},
]


def read_file(path, **options):
    return read_examples(path, DataOptions(**options))


def read_text(text, file_name="data.csv", **options):
    Path(file_name).write_text(text, encoding="utf-8", newline="")
    return read_file(file_name, **options)


def list_records(examples):
    return examples[list(ROWS[0])].to_dict("records")


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "transform",
    [
        lambda text, separator: text,
        lambda text, separator: "\ufeff" + text,
        lambda text, separator: text.replace("\r\n", "\r"),
        lambda text, separator: f"My data, March{separator * 4}\r\n\r\n" + text,
        lambda text, separator: "Text\r\n" + text,
        lambda text, separator: text.replace("\r\n", f"\r\n\r\n{separator * 4}\r\n"),
        lambda text, separator: text + f"Total{separator * 4}3\r\n",
        lambda text, separator: text.replace("fr", "ｆｒ", 1).replace("neutral", "Neutral."),
        lambda text, separator: text.replace("premise", " Premise ").replace("neutral", "NEUTRAL").replace("fr", "FR"),
    ],
    ids=[
        "clean",
        "bom",
        "cr",
        "title",
        "title-like-a-header",
        "empty-rows",
        "total",
        "fullwidth-and-punctuation",
        "case",
    ],
)
def test_delimited_file_variants_parse_to_identical_rows(tmp_path, separator, quoting, transform):
    toy.write_csv(tmp_path / "clean.csv", ROWS, delimiter=separator, quoting=quoting)
    content = transform((tmp_path / "clean.csv").read_bytes().decode(), separator)
    assert list_records(read_text(content)) == ROWS


def test_every_format_parses_to_an_identical_table(tmp_path):
    jsonl_content = "\n\n".join(map(json.dumps, ROWS))
    (tmp_path / "a.jsonl").write_text(jsonl_content)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl_content.encode()))
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    toy.write_csv(tmp_path / "A.TSV", ROWS, delimiter="\t")
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress((tmp_path / "A.TSV").read_bytes()))
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    for file_name in ("a.json", "a.jsonl", "a.jsonl.gz", "a.parquet", "A.TSV", "a.tsv.gz"):
        assert list_records(read_file(file_name)) == ROWS, file_name


CELL_STRATEGY = st.text("ab é\"'\t\n,;|", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_quoted_cells_round_trip(pairs, separator):
    with tempfile.TemporaryDirectory() as directory:
        rows = [{"premise": premise, "hypothesis": hypothesis, "label": "neutral"} for premise, hypothesis in pairs]
        assert get_texts(read_file(toy.write_csv(Path(directory, "a.tsv"), rows, delimiter=separator))) == pairs


@pytest.mark.parametrize("header", ["premise\thypo\tlabel", "premise\thypothesis\tlabel"])
def test_literal_quotes_in_unquoted_tsv_do_not_merge_rows(header):
    pairs = [('"Stop', "a"), ("b", '"c"'), ('now"', "d")]
    text = "\n".join([header, *(f"{premise}\t{hypothesis}\tneutral" for premise, hypothesis in pairs)])
    assert get_texts(read_text(text, "a.tsv")) == pairs


def test_official_layout_preserves_enclosing_quotes():
    assert get_texts(read_text('premise\thypo\tlabel\n"Go."\tb\tneutral\n', "a.tsv")) == [('"Go."', "b")]


def test_official_label_spellings_are_normalized():
    labels = read_text("premise,hypo,label\na,b,-\na,b,-1\na,b,\na,b,contradictory\n")["label"]
    assert labels.fillna("none").tolist() == ["none", "none", "none", "contradiction"]


def test_integer_labels_index_the_labels_option():
    examples = read_text("text,label\na,2\nb,0.0\nc,-1\nd,1E+00\n", labels="contradiction,neutral,entailment")
    assert examples["label"].fillna("none").tolist() == ["entailment", "contradiction", "none", "neutral"]


def test_column_mapping_overrides_default_names():
    text = "hypothesis,question,label,answer\na,b,x,neutral\n"
    examples = read_text(text, columns="premise=hypothesis,hypothesis=Question,label=answer")
    assert (get_texts(examples), examples["label"].tolist()) == ([("a", "b")], ["neutral"])


def test_limit_applies_per_language_and_preserves_order(tmp_path):
    path = toy.write_csv(tmp_path / "a.csv", toy.generate_multilingual_rows(30, ["sw", "ur", "de"])[0])
    assert read_file(path, limit=2, languages="UR, Swahili")["language"].tolist() == ["sw", "ur", "sw", "ur"]


@pytest.mark.parametrize(
    ("name", "code"),
    [("fr-CA", "fr"), ("fra_Latn", "fr"), ("French", "fr"), ("swh_Latn", "sw"), ("THAI", "th"), ("no", "no")]
    + [(name, None) for name in ("Frnch", "xx", "", "12", "../fr")],
)
def test_language_names_resolve_to_codes(name, code):
    assert find_language(name) == code


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"premise,hypothesis\n", "has no rows"),
        ("a.csv", b"premise,hypothesis\na,\n", "hypothesis column is empty"),
        ("a.tsv", b'premise\thypothesis\tlabel\n"a\tb\t-\nc"\td\t-\ne\tf\n', "line 4 has too few cells.*line 2"),
        ("a.csv", b"premise,claim\na,b\n", "no hypothesis column"),
        ("a.csv", b"Title\nfirst,second\na,b\n", "It has 'first', 'second'"),
        ("a.csv", b"premise,hypothesis,Premise\na,b,c\n", "two columns named 'premise'"),
        ("a.csv", b"premise,hypothesis\na,b\na,b,c\n", "line 3: 3 cells"),
        ("a.csv", b'premise,hypothesis\n"a,b\nc,d\n', "line 2: unexpected end of data"),
        ("a.csv", b"premise,hypothesis,language\na,b,fr\na,b,Klingonese\n", "row 3: unknown language 'Klingonese'"),
        pytest.param("a.jsonl", b" " * 2_000_001, "line 1 is over the limit", id="long-line"),
        ("a.csv", "premise,hypothesis\nété,b\n".encode("cp1252"), "not UTF-8"),
        pytest.param("a.csv", b"text\n" + b"a" * 100_001, "over the limit of 100,000", id="long-cell"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": ["a"]}', "must be one value"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.parquet", b"text\na\n", "Cannot read"),
        ("a.csv.gz", b"text\na\n", "Cannot read"),
        ("a.xlsx", b"PK", "not a zip file"),
        ("a.xls", b"", "Save it as"),
    ],
)
def test_invalid_file_errors_state_the_cause(file_name, content, message):
    Path(file_name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_file(file_name)


def test_quoted_line_breaks_are_parsed():
    assert get_texts(read_text('text\n"Hi, team\nit is late"\n"ok, thanks"\n')) == [
        ("Hi, team\nit is late",),
        ("ok, thanks",),
    ]
    for text in ('text,"Ticket\nnumber"\nhello,1\n', '"Ticket\nnumber",text\n1,hello\n'):
        assert get_texts(read_text(text)) == [("hello",)]


def test_missing_text_column_is_rejected():
    with pytest.raises(InputError, match="It has 'id', 'type', 'body'"):
        read_text("id,type,body\n1,image,photo\n2,text,hello\n3,text,bye\n")
    with pytest.raises(InputError, match="no column 'bodyy'"):
        read_text("text,body\na,b\n", columns="text=bodyy")


def test_groups_default_to_the_first_text_hash():
    assert read_text("text,group\na,x\nb,x\n")["group"].tolist() == ["x", "x"]
    groups = read_text("premise,hypothesis\nÉté  chaud,a\nb,b\ne\u0301te\u0301 chaud,c\n")["group"]
    assert groups[0] == groups[2] != groups[1]


def test_float_formatted_xnli_ids_are_normalized():
    assert read_text("id,premise,hypothesis\n3.0,a,b\n4.0,a,c\n5.0,a,d\n")["group"].tolist() == ["1"] * 3
    official_examples = read_text("Language,Pair ID,Prompt ID,Sentence 1,Sentence 2\nar,4.0,2.0,a,b\n")
    assert official_examples[["pair_id", "group"]].to_numpy().tolist() == [["4", "2"]]


def test_xnli_groups_are_the_same_in_every_language(real_data):
    examples = read_file(real_data / "xnli/test.parquet", languages="sw,ur", limit=7)
    assert examples["group"].tolist() == ["0", "0", "0", "1", "1", "1", "2"] * 2
    assert set(read_file(real_data / "formats/XNLI-1.0/xnli.test.tsv")["group"]) == {"2"}


def test_official_layouts_are_parsed(real_data):
    paths = [path for path in (real_data / "formats").rglob("*") if path.is_file()]
    assert len(paths) > 20
    for path in paths:
        lines = path.read_text(encoding="utf-8").strip("\n").split("\n")
        if path.suffix == ".jsonl":
            rows = [json.loads(line) for line in lines]
        else:
            rows = [dict(zip(lines[0].split("\t"), line.split("\t"), strict=False)) for line in lines[1:]]
        premise_key, hypothesis_key = ("premise", "hypo") if "hypo" in rows[0] else ("sentence1", "sentence2")
        examples = read_file(path)
        assert get_texts(examples) == [(row[premise_key].strip(), row[hypothesis_key].strip()) for row in rows], path
        labels = [row.get("gold_label", row.get("label", "-")) for row in rows]
        assert examples["label"].fillna("-").tolist() == labels, path


@pytest.mark.parametrize(
    ("relative_path", "row_count", "unlabelled_count"),
    [
        ("mnli/dev_matched.csv", 10_000, 185),
        ("mnli/dev_mismatched.csv", 10_000, 168),
        ("snli/snli_1.0_dev.jsonl.gz", 10_000, 158),
        ("watson/train.csv", 12_120, 0),
        ("sib200/eng_Latn/train.tsv", 701, 0),
    ],
)
def test_real_files_have_expected_row_counts(real_data, relative_path, row_count, unlabelled_count):
    examples = read_file(real_data / relative_path, labels=toy.CLASSES)
    assert (len(examples), examples["label"].isna().sum()) == (row_count, unlabelled_count)
