"""Held-out rows, folds, augmentation and mixing of training sets."""

import itertools
from pathlib import Path

import pandas as pd
import pytest
import toy
from fitting import fit_rows

from xnli_tta import InputError
from xnli_tta.model.classifier import Classifier
from xnli_tta.options import AugmentOptions, FitData
from xnli_tta.training.augment import Augmenter
from xnli_tta.training.splits import TrainingSets
from xnli_tta.translation.translator import Translator


def create_splits(**data_options):
    return TrainingSets.from_options(FitData(**data_options)).create_splits(seed=0)


def write_english_file(row_count):
    return toy.write_csv(Path(f"english_{row_count}.csv"), toy.generate_english_rows(row_count))


def write_multilingual_file(name, row_count, languages):
    examples, _ = toy.generate_multilingual_rows(row_count, languages)
    return toy.write_csv(Path(name), examples)


def test_validation_examples_are_excluded_from_training():
    assert len(create_splits(train=write_english_file(30), validation=write_english_file(9)).train) == 21


def test_validation_file_equal_to_the_training_file_is_rejected():
    path = write_english_file(30)
    with pytest.raises(InputError, match="Every training example"):
        create_splits(train=path, validation=path)


def test_held_out_rows_share_no_premise_with_training_rows():
    splits = create_splits(train=write_english_file(300))
    assert len(splits.train) == 270
    assert len(splits.validation) == 30
    assert set(splits.train["premise"]).isdisjoint(splits.validation["premise"])


def test_validation_uses_only_the_training_languages():
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(6, start=90)]
    foreign_rows, _ = toy.generate_multilingual_rows(6)
    validation_path = toy.write_csv(Path("validation.csv"), english_rows + foreign_rows)
    splits = create_splits(train=write_english_file(9), validation=validation_path)
    assert splits.validation["language"].tolist() == ["en"] * 6


def test_splits_are_stratified_and_never_separate_groups_or_duplicate_texts():
    rows = [
        {
            "text": f"Text {index // 2}" + "!" * (index % 2),
            "group": (index + 1) // 2 if index % 4 in (1, 2) else -index,
            "label": "rare" if index < 100 else "usual",
        }
        for index in range(1000)
    ]
    datasets = TrainingSets.from_options(FitData(train=toy.write_csv(Path("train.csv"), rows)))
    fold_splits = [datasets.create_splits(0, fold_index, 5) for fold_index in range(5)]
    assert sorted(pd.concat(splits.fold for splits in fold_splits)["id"].astype(int)) == list(range(1000))
    for splits in fold_splits:
        assert splits.fold["label"].value_counts().to_dict() == {"usual": 180, "rare": 20}
        assert splits.validation["label"].value_counts().to_dict() == {"usual": 72, "rare": 8}
        for first_table, second_table in itertools.combinations([splits.train, splits.validation, splits.fold], 2):
            assert set(first_table["group"]).isdisjoint(second_table["group"])
            assert set(first_table["text"].str.rstrip("!")).isdisjoint(second_table["text"].str.rstrip("!"))


def augment_splits(splits, **options):
    augmenter = Augmenter(AugmentOptions(**options), Translator("services:append_pivot_marker"), seed=0)
    return augmenter.augment_splits(splits, "cpu", sentence_count=0, quiet=True)


@pytest.mark.parametrize(
    ("options", "expected_language_counts", "expected_validation_language"),
    [
        ({"into": "de"}, {"en": 54, "de": 54}, "en"),
        ({"into": "de", "mode": "replace"}, {"de": 54}, "de"),
        ({"round_trips": 2, "pivots": "de,fr,en"}, {"en": 108}, "en"),
    ],
)
def test_augmented_rows_derive_from_training_rows_only(options, expected_language_counts, expected_validation_language):
    splits = create_splits(train=write_english_file(60))
    augmented_splits = augment_splits(splits, **options)
    assert augmented_splits.train["language"].value_counts().to_dict() == expected_language_counts
    assert set(augmented_splits.validation["language"]) == {expected_validation_language}
    assert set(augmented_splits.train["group"]) == set(splits.train["group"])


def test_round_trips_sample_their_pivots_independently():
    splits = create_splits(train=write_english_file(60))
    added_rows = augment_splits(splits, round_trips=2, pivots="de,fr,en").train.iloc[len(splits.train) :]
    pivot_markers = {tuple(text.split()[-2:]) for text in added_rows["hypothesis"]}
    assert pivot_markers == set(itertools.product(["viade", "viafr"], repeat=2))


def test_provenance_includes_the_original_rows_and_their_round_trips(encoder):
    augment_options = AugmentOptions(round_trips=1, pivots="fr", mode="replace")
    metrics = fit_rows(
        encoder,
        60,
        optimizer={"lr": 1e-5},
        trainer={"max_steps": 1},
        augment=augment_options,
        translator="services:append_pivot_marker",
    )
    assert metrics["train_rows"] == 54
    assert len(Classifier.load("out").provenance.hashes) == 2 * 54


@pytest.fixture
def training_paths():
    """Return the paths of two files: 300 non-English rows, and the same 300 rows plus 900 English rows."""
    foreign_rows, _ = toy.generate_multilingual_rows(300, ["sw", "fr"])
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(900)]
    first_path = toy.write_csv(Path("first.csv"), foreign_rows)
    return [first_path, toy.write_csv(Path("second.csv"), english_rows + foreign_rows)]


def test_held_out_rows_are_excluded_from_every_training_set(training_paths):
    splits = create_splits(train=training_paths)
    assert len(splits.train) == 900 + 2 * (300 - len(splits.validation))


def test_weights_set_the_relative_row_counts(training_paths):
    splits = create_splits(train=training_paths, weights="2,1")
    assert len(splits.train) == round(1.5 * (300 - len(splits.validation)))


def test_mismatched_weight_count_is_rejected(training_paths):
    with pytest.raises(InputError, match="has 3 values"):
        create_splits(train=training_paths, weights="1,2,3")


def test_match_sets_the_shares_of_the_available_languages(training_paths):
    target_path = write_multilingual_file("target.csv", 50, ["en", "en", "en", "sw", "th"])
    languages = create_splits(train=training_paths, match=target_path).train["language"]
    assert languages.value_counts(normalize=True).to_dict() == pytest.approx({"en": 0.75, "sw": 0.25}, abs=0.01)
