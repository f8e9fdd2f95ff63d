"""Groups, parallel rows, duplicates and the record of a model's training rows."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.data.examples import hash_examples, load_examples, read_examples
from xnli_tta.data.overlap import TrainingProvenance, hash_rows
from xnli_tta.data.sources import Source
from xnli_tta.data.text import normalize_text
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.evaluation_inputs import read_evaluation_inputs
from xnli_tta.inference.evaluation_splits import find_trained_rows
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.options import FitData, TtaData


def generate_rows(language, seed, ids=range(100), sorted_labels=False):
    """Return rows that are parallel across calls with the same `seed`: equal labels and correlated lengths."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(toy.CLASSES, len(ids))
    if sorted_labels:
        labels = sorted(labels)
    lengths = generator.integers(1, 30, len(ids))
    return [
        {"id": row_id, "language": language, "text": f"{language} {seed} {row_id}" + " word" * length, "label": label}
        for row_id, length, label in zip(ids, lengths, labels, strict=True)
    ]


def write_rows(rows, file_name="data.csv"):
    return toy.write_csv(Path(file_name), rows)


@pytest.mark.parametrize("ids", [range(100), range(0, 700, 7)])
@pytest.mark.parametrize("sorted_labels", [False, True])
def test_parallel_rows_are_one_group(ids, sorted_labels):
    rows = [row for language in ("de", "en", "fr") for row in generate_rows(language, 0, ids, sorted_labels)]
    groups = read_examples(write_rows(rows))["group"].tolist()
    assert groups == read_examples(write_rows(rows[100:200]))["group"].tolist() * 3


@pytest.mark.parametrize("sorted_labels", [False, True])
def test_unrelated_rows_with_the_same_row_numbers_are_separate_groups(sorted_labels):
    rows = generate_rows("en", 0, sorted_labels=sorted_labels) + generate_rows("de", 1, sorted_labels=sorted_labels)
    assert read_examples(write_rows(rows))["group"].nunique() == 200


def test_held_out_translations_are_excluded_across_files():
    paths = [write_rows(generate_rows(language, 0), f"{language}.csv") for language in ("en", "de")]
    train_examples, validation_examples, _ = toy.read_training_splits(FitData(train=paths), seed=0)
    assert len(train_examples) == 200 - 2 * len(validation_examples)
    assert not set(train_examples["id"]) & set(validation_examples["id"])


def test_translation_of_a_training_row_counts_as_trained():
    examples = read_examples(write_rows(generate_rows("en", 0) + generate_rows("de", 0)))
    trained_mask = find_trained_rows(
        examples, TrainingProvenance.from_examples(examples[:3]), Source("data.csv"), fitting=False
    )
    assert np.flatnonzero(trained_mask).tolist() == [0, 1, 2, 100, 101, 102]


@pytest.mark.parametrize(
    "get_group",
    [lambda row: row["id"] % 2, lambda row: row["label"], lambda row: row["id"] // 4 % 25],
    ids=["two values", "the class", "one group per class"],
)
def test_fit_rejects_too_few_groups(get_group):
    rows = [row | {"group": get_group(row)} for row in generate_rows("en", 0)]
    if len({row["group"] for row in rows}) == 25:
        rows = [row | {"label": f"class {row['group']}"} for row in rows]
    path = write_rows(rows)
    with pytest.raises(InputError, match=r"the column 'group' .* --data.columns group=none"):
        toy.read_training_splits(FitData(train=path), seed=0)
    assert len(toy.read_training_splits(FitData(train=path, columns="group=none"), seed=0)[0]) >= 75


def test_source_metadata_is_returned_in_a_record():
    path = write_rows([{"text": "The parcel has not arrived yet.", "team": "a"}])
    loaded_examples = load_examples(path, TtaData(columns="group=team"))
    assert (loaded_examples.has_ids, loaded_examples.has_detected_languages, loaded_examples.group_column) == (
        False,
        True,
        "team",
    )
    assert not loaded_examples.table.attrs


@pytest.fixture
def inference_config():
    checkpoint = toy.save_tiny_model(Path("model"), classes=toy.CLASSES)
    return InferenceConfig.resolve(InferenceOptions(checkpoint=checkpoint, views="none"))


def test_tta_test_rejects_too_few_groups(inference_config):
    path = write_rows([row | {"team": row["id"] % 12} for row in generate_rows("de", 0)])
    with pytest.raises(InputError, match="the column 'team' has 12 groups in 100 rows"):
        read_evaluation_inputs(TtaData(test=path, columns="group=team"), inference_config)


def test_tta_test_removes_the_duplicates_that_audit_counts(inference_config, run_command):
    test_rows = generate_rows("de", 0)
    duplicate_rows = [row | {"text": row["text"].upper() + "!", "language": "nl"} for row in test_rows[:2]]
    duplicate_rows += [row | {"text": row["text"].replace(" ", ", ")} for row in test_rows[2:6]]
    test_rows += generate_rows("nl", 2, range(200, 205))
    write_rows(test_rows, "test.csv")
    write_rows(generate_rows("de", 1, range(100, 130)) + duplicate_rows, "validation.csv")
    assert '"premise": 6' in run_command("audit", "--data.train", "test.csv", "--data.test", "validation.csv", "--json")
    inputs = read_evaluation_inputs(TtaData(test="test.csv", validation="validation.csv"), inference_config)
    assert (inputs.examples["split"] == "validation").sum() == 30


def test_xnli_rows_of_a_training_split_count_as_trained(real_data):
    validation_table, test_table = (
        pd.read_parquet(real_data / f"xnli/{split}.parquet") for split in ("validation", "test")
    )
    pd.concat([validation_table[:3], test_table[100:200]]).drop(columns="id").to_parquet("data.parquet")
    provenance = TrainingProvenance(xnli_splits=("validation",))
    trained_mask = find_trained_rows(read_examples("data.parquet"), provenance, Source("data.parquet"), fitting=False)
    assert np.flatnonzero(trained_mask).tolist() == [0, 1, 2]


def serialize_array(values):
    buffer = io.BytesIO()
    np.save(buffer, np.array(values, np.uint64))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content", [None, b"", b"not an array", serialize_array([]), serialize_array([1, 2])[:-3], serialize_array([1, 3])]
)
def test_corrupt_training_hashes_are_reported(content, tmp_path):
    TrainingProvenance(np.array([1, 2], np.uint64), ("en",)).save(tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in TrainingProvenance.FILES}
    assert TrainingProvenance.load(files.get).hashes.tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"trained_on\.npy"):
        TrainingProvenance.load((files | {"trained_on.npy": content}).get)


def test_row_hashes_match_stored_values():
    table = pd.DataFrame({"premise": ["Été, chaud"], "hypothesis": ["?"]})
    assert hash_rows(table).tolist() == [17129648831552724508]


@given(st.lists(st.text("aAé e\u0301\t\n\xa0\u2003\x1f\x85.", max_size=4), min_size=1, max_size=20))
def test_example_keys_ignore_only_spacing_and_composition(texts):
    keys = hash_examples(pd.DataFrame({"language": "fr", "text": texts}), ["text"])
    assert pd.factorize(keys)[0].tolist() == pd.factorize(pd.Series(map(normalize_text, texts)))[0].tolist()
