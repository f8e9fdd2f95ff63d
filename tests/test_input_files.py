"""Directories, JSON layouts, encodings, compressed files, language columns and archive URLs."""

import base64
import csv
import gzip
import json
import os
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.data.archives import build_request, find_official_examples
from xnli_tta.data.examples import read_examples
from xnli_tta.data.formats import json_records, limits, rows
from xnli_tta.data.formats.formulas import escape_formula, unescape_formula
from xnli_tta.data.sources import Source, read_raw_rows
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions

ENGLISH_OPTIONS = DataOptions(language="en")
SEVERITY_CSV = "id,text,label\n00001,fine,None\n00002,NA,Mild\n00003,bad,Severe\n"


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("name", ["test.csv", "test/part.csv", "data/test-00000-of-00001.csv", "tickets.csv"])
def test_directory_and_its_file_are_read_as_equal_tables(name):
    write_files({f"data/{name}": SEVERITY_CSV, "data/notes.txt": "About", "data/.hidden.csv": "", "data/~$a.xlsx": ""})
    pd.testing.assert_frame_equal(
        read_examples("data", ENGLISH_OPTIONS), read_examples(f"data/{name}", ENGLISH_OPTIONS)
    )
    assert Source.parse("data", "test").list_files() == [Path("data", name)]


def test_directory_rows_are_numbered_across_files():
    write_files({"data/a.csv": SEVERITY_CSV, "data/b.jsonl": '\n{"text": "last", "extra": 1}'})
    examples = read_examples("data", ENGLISH_OPTIONS, labelled=False)
    assert examples["text"].tolist() == ["fine", "NA", "bad", "last"]
    assert [
        row.number for row in read_raw_rows(Source.parse("data", "test"), ENGLISH_OPTIONS)
    ] == examples.index.tolist()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            {"data/a.csv": SEVERITY_CSV, "data/b.csv": "text,language\na,fr\nb,Frnch\n"},
            r"b\.csv, row 3: unknown language",
        ),
        ({"data/a.csv": SEVERITY_CSV, "data/b.csv": "premise,hypothesis\na,b\n"}, r"b\.csv has premise and hypothesis"),
        ({"data/a.csv": SEVERITY_CSV, "data/a.tsv": SEVERITY_CSV}, "two formats"),
        ({"data/train.csv": SEVERITY_CSV}, "no such split: test.*data:train"),
        ({"data/a.pdf": ""}, "has no file that ends in"),
    ],
)
def test_directory_errors_name_the_cause(contents, message):
    write_files(contents)
    with pytest.raises(InputError, match=message):
        read_examples("data", ENGLISH_OPTIONS)


def test_dev_is_the_validation_split():
    assert Source.parse("xnli:dev", "test") == Source("xnli", "validation")


def test_file_name_that_is_not_utf8_is_printable():
    name = os.fsdecode(b"caf\xe9.csv")
    write_files({name: SEVERITY_CSV})
    assert len(read_examples(name, ENGLISH_OPTIONS)) == 3
    assert str(Source.parse(name, "test")) == "caf\\xe9.csv"


def test_commands_accept_file_names_that_are_not_utf8(run_command, fit_directory):
    test_path, translations_path, output_path = (
        os.fsdecode(b"%s\xe9.csv" % file_name) for file_name in (b"test", b"mt", b"out")
    )
    for file_name, table in zip((test_path, translations_path), toy.generate_multilingual_rows(30), strict=True):
        toy.write_csv(Path(file_name), table)
    run_command(
        "tta-test",
        "--checkpoint",
        fit_directory,
        "--data.test",
        test_path,
        "--translations",
        translations_path,
        "--out",
        "out",
    )
    run_command(
        "predict",
        "--aggregator",
        "out",
        "--input",
        test_path,
        "--translations",
        translations_path,
        "--output",
        output_path,
    )
    assert pd.read_csv(output_path)["prediction"].tolist() == toy.CLASSES * 10


def test_script_tag_matches_translations_of_its_language(run_command, fit_directory):
    examples, translations = toy.generate_multilingual_rows(6, ["zh"])
    toy.write_csv(Path("test.csv"), [row | {"language": "zh-TW"} for row in examples])
    flags = ["--input", "test.csv", "--translations", toy.write_csv(Path("mt.csv"), translations)]
    run_command("predict", "--checkpoint", fit_directory, *flags, "--output", "out.csv")
    assert pd.read_csv("out.csv")["status"].tolist() == ["ok"] * 6


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_may_exceed_the_line_limit(indent, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_LINE_LENGTH", 50)
    texts = [f"row [{index}], é" for index in range(200)]
    pd.DataFrame({"text": texts}).to_json("data.json", orient="records", indent=indent)
    assert read_examples("data.json", ENGLISH_OPTIONS)["text"].tolist() == texts


def test_json_line_without_a_key_has_an_empty_cell(monkeypatch):
    monkeypatch.setattr(rows, "ROW_BATCH_SIZE", 2)
    records = [{"id": 1}, {"body": "a", "label": "x"}, {"body": "b", "category": "y"}, {"id": 4}, {"id": 5}]
    write_files({"data.jsonl": "\n".join(map(json.dumps, records))})
    options = DataOptions(language="en", columns="text=body")
    assert read_examples("data.jsonl", options, labelled=False)["text"].tolist() == ["", "a", "b", "", ""]
    assert read_examples("data.jsonl", options)["label"].fillna("").tolist() == ["x", ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "```csv\ntext\na\n```\n", "line 1 is a Markdown code fence"),
        ("a.jsonl", '// note\n{"text": "a"}', "line 1: not valid JSON.*no comments"),
        ("a.jsonl", '{"text": "a",}', "line 1: not valid JSON.*trailing comma"),
        ("a.json", '[{"text": "a"},\n]', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}', "Expecting ',' or ']'"),
        ("a.json", '[{"text": "a"}][{"text": "b"}]', "Extra data"),
        ("a.jsonl", '{"body": "a"}', "no text column. It has 'body'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "note": "\\ud83d"}', "line 2: .* half of a surrogate pair"),
        ("a.csv", "text\na\n".encode("utf-16"), "line 1 is not UTF-8: .* 0xff .*--encoding utf-16"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "NUL characters.*--encoding utf-16"),
        pytest.param("a.csv", ("text\n" + "a\n" * 9000 + "é\n").encode("cp1252"), "line 9002 is not", id="cp1252"),
    ],
)
def test_invalid_text_files_name_the_line_and_cause(name, content, message):
    write_files({name: content})
    with pytest.raises(InputError, match=message):
        read_examples(name, ENGLISH_OPTIONS)


def test_parquet_text_that_is_not_utf8_is_rejected():
    pq.write_table(pa.table({"text": pa.array([b"caf\xe9"]).view(pa.string())}), "data.parquet")
    with pytest.raises(InputError, match="text is not valid UTF-8"):
        read_examples("data.parquet", ENGLISH_OPTIONS)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "padded.xlsx"])
def test_expansion_over_the_limit_is_rejected(name, monkeypatch):
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT", 0)
    write_files({"a.csv.gz": gzip.compress(b"text\n" + b"a\n" * 500_000)})
    workbook = openpyxl.Workbook()
    for text in ["text", *["a" * 30_000] * 100]:
        workbook.active.append([text])
    workbook.save("a.xlsx")
    with zipfile.ZipFile("padded.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 1_000_000)
    with pytest.raises(InputError, match="expands to over"):
        read_examples(name, ENGLISH_OPTIONS)


@given(st.text("'=+-@ a1(", max_size=6))
def test_formula_escaping_is_reversible(cell):
    assert unescape_formula(escape_formula(cell)) == cell


def test_predictions_csv_is_read_as_the_original_texts(run_command, fit_directory):
    texts = ["=1+1", "- the cat runs", "'=quoted", "'plain", "@cat (dog)"]
    pd.DataFrame({"premise": texts, "hypothesis": "the cat"}).to_csv("0.csv", index=False)
    for index in (0, 1):
        flags = ["--input", f"{index}.csv", "--output", f"{index + 1}.csv", "--data.language", "en"]
        run_command("predict", "--checkpoint", fit_directory, "--views", "none", *flags)
        assert read_examples(f"{index + 1}.csv", ENGLISH_OPTIONS)["premise"].tolist() == texts
    assert list(csv.reader(Path("2.csv").read_text().splitlines()))[1][0] == "'=1+1"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["unk", "TBD", "unknown", "mul", "N/A"], "en"),
        (["Tagalog", "tl", "fil", "tgl_Latn"], "fil"),
        (["nb", "no", "nb-NO", "Norwegian", "nob_Latn"], "no"),
        (["zh-TW", "zh_HK", "zho_Hant", "Traditional Chinese"], "zh-Hant"),
        (["zh-CN", "zho_Hans", "Chinese"], "zh"),
        (["ko", "kor_Hang"], "ko"),
        (["sr-Latn"], "sr-Latn"),
    ],
)
def test_language_spellings_are_normalized(names, expected):
    pd.DataFrame({"text": "a", "language": names}).to_csv("data.csv", index=False)
    assert read_examples("data.csv", ENGLISH_OPTIONS)["language"].tolist() == [expected] * len(names)


def test_language_code_selects_every_script():
    write_files({"data.csv": "text,language\na,zh-TW\nb,zh\nc,fr\n"})
    assert read_examples("data.csv", DataOptions(languages="zh"))["text"].tolist() == ["a", "b"]
    assert read_examples("data.csv", DataOptions(languages="zh-TW"))["text"].tolist() == ["a"]


@pytest.mark.parametrize("template", ["http://me:SECRET@{}", "http://me:SECRET/x@{}", "http://{}?pass=SECRET"])
def test_archive_errors_omit_credentials(template, http_server):
    with pytest.raises(InputError) as exception_info:
        find_official_examples(template.format(http_server[1].removeprefix("http://")), "test")
    assert "SECRET" not in str(exception_info.value)


def test_archive_credentials_are_sent_as_basic_authentication():
    request = build_request("http://me:p%40ss@127.0.0.1/xnli/", "a.zip")
    assert request.full_url == "http://127.0.0.1/xnli/a.zip"
    assert request.get_header("Authorization") == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
