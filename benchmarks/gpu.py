"""Compare speed on one GPU with the peers in the same run. Weights are random, so nothing is downloaded.

    make bench-gpu [DATA=...] [FLAGS="--tokenizer MBERT"]

docs/results.md says what DATA contains. Without it and mBERT's tokenizer, the text is synthetic.
The exit status is 1 if a required speed ratio is not reached.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import gpu_peers as peers
import lightning as L
import pandas as pd
import random_models
import torch
import transformers
from gpu_peers import UNTIMED_STEP_COUNT, get_time, measure_seconds
from processes import check_requirement, exit_with_requirements, list_pairs

from xnli_tta import Predictor
from xnli_tta.commands.fit import fit
from xnli_tta.commands.predict import predict
from xnli_tta.model.classifier import Classifier
from xnli_tta.options import DataOptions, FitData, ModelOptions
from xnli_tta.translation import models, translator

PREDICTED_ROW_COUNT = 100_000
TRAINING_STEP_COUNT = 350
TRANSLATED_SENTENCE_COUNT = 8192
OUTPUT_LENGTH = 32
SINGLE_PAIR_COUNT = 300
REPEAT_COUNT = 3
TRAINER_OPTIONS = {"devices": 1, "logger": False, "enable_progress_bar": False}
step_times = []


class StepTimer(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in (UNTIMED_STEP_COUNT, TRAINING_STEP_COUNT):
            step_times.append(get_time())


def report_ratio(title, item_count, seconds, peer_seconds, min_ratio):
    for name, duration in {**peer_seconds, "xnli_tta": seconds}.items():
        print(f"  {name}: {item_count / duration:,.0f} per second ({duration:.3f} s)")
    ratio = min(peer_seconds.values()) / seconds
    check_requirement(f"{title}: {ratio:.2f} times the fastest peer; must reach {min_ratio}", ratio >= min_ratio)


def measure_predict(checkpoint, input_path, output_path):
    """Return the seconds of `predict`, excluding reading the weights and including their transfer to the GPU."""
    classifier = Classifier.load(checkpoint)
    options = {"views": "none", "data": DataOptions(language="en"), "trainer": TRAINER_OPTIONS, "overwrite": True}
    with mock.patch.object(Classifier, "load", return_value=classifier):
        return measure_seconds(functools.partial(predict, checkpoint, str(input_path), str(output_path), **options))


def compare_predict(checkpoint, rows, directory):
    input_path, output_path, sample_path = (directory / f"{name}.parquet" for name in ("input", "output", "sample"))
    rows[["premise", "hypothesis"]].to_parquet(input_path)
    sample = rows.iloc[::50]
    sample[["premise", "hypothesis"]].to_parquet(sample_path)
    peers.predict_sorted(*peers.load_classifier(checkpoint, torch.float32), 16_384, sample_path, output_path)
    expected_predictions = pd.read_parquet(output_path)["prediction"].to_numpy()

    def print_agreement(name):
        changed_count = (pd.read_parquet(output_path)["prediction"].to_numpy()[::50] != expected_predictions).sum()
        print(
            f"  {name}: {changed_count} of {len(expected_predictions):,} predictions differ from float32's", flush=True
        )

    model, tokenizer = peers.load_classifier(checkpoint, torch.bfloat16)
    functions = {
        f"transformers, {token_budget:,} tokens per batch": functools.partial(
            peers.predict_sorted, model, tokenizer, token_budget
        )
        for token_budget in (32_768, 131_072)
    }
    cross_encoder = peers.load_cross_encoder(checkpoint)
    functions["CrossEncoder, 512 pairs per batch"] = functools.partial(peers.predict_cross_encoder, cross_encoder, 512)
    peer_seconds = {}
    for name, function in functions.items():
        function(sample_path, output_path)
        peer_seconds[name] = measure_seconds(function, input_path, output_path)
        print_agreement(name)
    measure_predict(checkpoint, sample_path, output_path)
    durations = [measure_predict(checkpoint, input_path, output_path) for _ in range(REPEAT_COUNT)]
    print_agreement("xnli_tta")
    print("  xnli_tta's runs, s:", *(f"{duration:.2f}" for duration in durations))
    report_ratio("predict", len(rows), statistics.median(durations), peer_seconds, 2)


def compare_training(checkpoint, rows, directory):
    peer_seconds = {"Trainer": peers.measure_trainer(checkpoint, rows, directory)}
    rows.to_parquet(directory / "train.parquet")
    validation_rows = random_models.generate_pairs(12, seed=9).assign(label=random_models.CLASSES[0])
    validation_rows.to_parquet(directory / "validation.parquet")
    fit(
        ModelOptions(name=checkpoint, max_length=128),
        FitData(train=str(directory / "train.parquet"), validation=str(directory / "validation.parquet")),
        trainer=TRAINER_OPTIONS | {"max_steps": TRAINING_STEP_COUNT, "callbacks": [f"{__name__}.StepTimer"]},
        out=str(directory / "fit"),
    )
    row_count = 32 * (TRAINING_STEP_COUNT - UNTIMED_STEP_COUNT)
    report_ratio("Fine-tuning", row_count, step_times[-1] - step_times[-2], peer_seconds, 2)


def compare_translation(sentences, directory):
    """Compare translation speed at OUTPUT_LENGTH tokens per sentence. xnli_tta's time includes its cache writes."""
    checkpoint = random_models.save_random_marian(directory / "marian", sentences)
    warm_up_sentences, sentences = sentences[-256:], sentences[:TRANSLATED_SENTENCE_COUNT]
    model, tokenizer = peers.load_translator(checkpoint)
    peers.translate_sorted(model, tokenizer, 256, OUTPUT_LENGTH, warm_up_sentences)
    peer_seconds = {
        f"generate, {batch_size:,} sentences per batch": measure_seconds(
            peers.translate_sorted, model, tokenizer, batch_size, OUTPUT_LENGTH, sentences
        )
        for batch_size in (512, 1024, 2048)
    }
    engine = translator.Translator(checkpoint)
    engine.device = "cuda"
    recipe = engine.build_recipe(["fr", "en"])
    with (
        mock.patch.object(models, "get_output_limit", return_value=OUTPUT_LENGTH),
        mock.patch.object(translator, "require_valid_outputs"),  # this check rejects random output
    ):
        engine.translate_texts(warm_up_sentences, recipe)
        seconds = measure_seconds(engine.translate_texts, sentences, recipe)
    report_ratio("Translation", len(sentences), seconds, peer_seconds, 1.2)


def measure_calls(function, examples):
    for example in examples[SINGLE_PAIR_COUNT:]:
        function(example)
    return sum(measure_seconds(function, example) for example in examples[:SINGLE_PAIR_COUNT])


def compare_single_pairs(checkpoint, examples):
    peer_seconds = {
        f"pipeline, {dtype}": measure_calls(peers.load_pipeline(checkpoint, dtype), examples)
        for dtype in (torch.bfloat16, torch.float32)
    }
    seconds = measure_calls(Predictor(checkpoint, views="none"), examples)
    report_ratio("One pair", SINGLE_PAIR_COUNT, seconds, peer_seconds, 2)


def read_rows(data_directory):
    """Return the rows to predict, the rows to train on, and sentences to translate."""
    training_row_count = 32 * TRAINING_STEP_COUNT
    if data_directory is None:
        rows = random_models.generate_pairs(PREDICTED_ROW_COUNT, seed=1)
        return rows, random_models.generate_pairs(training_row_count, seed=2), rows["hypothesis"][:9000].tolist()
    xnli_rows = pd.concat(pd.read_parquet(data_directory / f"xnli/{split}.parquet") for split in ("test", "validation"))
    french_rows = xnli_rows.query("language == 'fr'")
    sentences = (
        pd.concat([french_rows["premise"], french_rows["hypothesis"]]).drop_duplicates().sample(frac=1, random_state=0)
    )
    training_rows = pd.read_parquet(data_directory / "mnli/train.parquet").head(training_row_count)
    return (
        xnli_rows.drop_duplicates(["premise", "hypothesis"]).head(PREDICTED_ROW_COUNT),
        training_rows,
        sentences.tolist(),
    )


def main():
    sections = ("predict", "training", "translation", "single")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--tokenizer", help="a directory or hub name with mBERT's tokenizer")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}", flush=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", ".*sacremoses")
    torch.backends.cuda.enable_cudnn_sdp(False)  # its planning for each new shape would slow the peers
    rows, training_rows, sentences = read_rows(arguments.data)
    if arguments.tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    else:
        tokenizer = random_models.build_word_tokenizer(rows["premise"].unique())
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["XNLI_TTA_CACHE"] = str(directory / "cache")
        sample = rows.sample(2 * SINGLE_PAIR_COUNT, random_state=0)
        checkpoint = random_models.save_random_mbert(directory / "mbert", tokenizer, sample[:256], "cuda")
        comparisons = {
            "predict": lambda: compare_predict(checkpoint, rows, directory),
            "training": lambda: compare_training(checkpoint, training_rows, directory),
            "translation": lambda: compare_translation(sentences, directory),
            "single": lambda: compare_single_pairs(checkpoint, list_pairs(sample)),
        }
        for name in arguments.only:
            comparisons[name]()
            torch.cuda.empty_cache()
    exit_with_requirements()


if __name__ == "__main__":
    main()
