"""Measure the host overhead of `predict`, with Parquet input and output, two views and a stub model.

python benchmarks/pipeline.py                        # no tokenizer, on one core
python benchmarks/pipeline.py --tokenizer DIRECTORY  # a real tokenizer, compared with `tokenizers` alone

Imports and a warm-up run are not timed. Every sentence is distinct, unless --pairs names real data.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import transformers

from xnli_tta.commands.predict import predict
from xnli_tta.data.examples import read_examples
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import ScoredTexts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import toy

WORD_COUNTS = {"premise": 18, "hypothesis": 9}  # XNLI's means
TEXT_COLUMNS = list(WORD_COUNTS)
ENGLISH_TEXT_COLUMNS = [f"{column}_en" for column in TEXT_COLUMNS]
WARM_UP_ROW_COUNT = 1000


class StubScorer:
    margin_threshold = 0.0
    description = "a stub"

    def __init__(self, classifier, dtype):
        self.class_count = len(classifier.classes)
        self.generator = np.random.default_rng(0)

    def check_precision(self, sample, max_length, calibration_texts=()):
        pass

    def score_tokens(self, tokens):
        logits = self.generator.random((len(tokens.truncated_mask), self.class_count), np.float32)
        return ScoredTexts(logits, tokens.truncated_mask, np.zeros(len(tokens.truncated_mask), bool))

    score_reference_tokens = score_tokens


def skip_tokenizing(classifier, texts, max_length):
    return SimpleNamespace(truncated_mask=np.zeros(len(texts), bool))


def generate_examples(row_count, words):
    generator = np.random.default_rng(0)
    columns = {"language": "fr"}
    for name, word_count in zip([*TEXT_COLUMNS, *ENGLISH_TEXT_COLUMNS], 2 * list(WORD_COUNTS.values()), strict=True):
        indices = generator.integers(len(words), size=(row_count, word_count))
        columns[name] = [" ".join(sentence) for sentence in np.array(words, object)[indices].tolist()]
    return pd.DataFrame(columns)


def read_pairs(source, row_count):
    """Use the first half of the pairs as the examples, and the second half as their views."""
    pairs = read_examples(source)[TEXT_COLUMNS]
    row_count = min(row_count, len(pairs) // 2)
    views = pairs.iloc[row_count : 2 * row_count].set_axis(ENGLISH_TEXT_COLUMNS, axis=1).reset_index(drop=True)
    return pd.concat([pairs.iloc[:row_count], views], axis=1).assign(language="fr")


def write_inputs(examples, directory, separate_translations):
    """Return `predict`'s arguments for these examples."""
    arguments = {"input": str(directory / "input.parquet"), "output": str(directory / "output.parquet")}
    if separate_translations:
        column_names = {column: f"source_{column}" for column in TEXT_COLUMNS} | dict(
            zip(ENGLISH_TEXT_COLUMNS, TEXT_COLUMNS, strict=True)
        )
        arguments["translations"] = str(directory / "translations.parquet")
        examples.rename(columns=column_names).assign(view_language="en").to_parquet(arguments["translations"])
        examples = examples.drop(columns=ENGLISH_TEXT_COLUMNS)
    examples.to_parquet(arguments["input"])
    return arguments


def measure_seconds(function, *arguments, **keyword_arguments):
    """Return the wall-clock time, and the CPU time of all threads."""
    start_times = np.array([time.perf_counter(), time.process_time()])
    function(*arguments, **keyword_arguments)
    return np.array([time.perf_counter(), time.process_time()]) - start_times


def encode_pairs(tokenizer, pairs):
    for start_index in range(0, len(pairs), 8192):
        tokenizer.backend_tokenizer.encode_batch_fast(pairs[start_index : start_index + 8192])


def print_speed(name, text_count, seconds):
    wall_seconds, cpu_seconds = seconds
    print(
        f"{name}: {wall_seconds:.2f} s, {text_count / wall_seconds:,.0f} texts/s; "
        f"{cpu_seconds:.2f} CPU s, {text_count / cpu_seconds:,.0f} texts/CPU s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--tokenizer", help="a model directory or hub name")
    parser.add_argument("--pairs", help="labelled pairs to use instead of random words, as for --data.test")
    parser.add_argument("--separate_translations", action="store_true", help="match the view from a second file")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer) if options.tokenizer else None
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha()) if tokenizer else toy.WORDS
    examples = read_pairs(options.pairs, options.rows) if options.pairs else generate_examples(options.rows, words)

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch("xnli_tta.inference.ensemble.Scorer", StubScorer))
        config = {"vocab_size": len(tokenizer), "max_position_embeddings": 512} if tokenizer else {}
        checkpoint = toy.save_tiny_model(directory / "model", classes=toy.CLASSES, **config)
        if tokenizer:
            tokenizer.save_pretrained(checkpoint)
        else:
            stack.enter_context(mock.patch.object(Classifier, "tokenize_texts", skip_tokenizing))
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for table in (examples.head(WARM_UP_ROW_COUNT), examples):
            arguments = write_inputs(table, directory, options.separate_translations)
            seconds = measure_seconds(predict, checkpoint, **arguments, trainer=toy.TRAINER_OPTIONS, overwrite=True)
    print_speed("predict", 2 * len(examples), seconds)
    if tokenizer:
        pairs = [
            pair
            for columns in (TEXT_COLUMNS, ENGLISH_TEXT_COLUMNS)
            for pair in examples[columns].itertuples(False, None)
        ]
        tokenizer_seconds = measure_seconds(encode_pairs, tokenizer, pairs)
        print_speed("tokenizers", len(pairs), tokenizer_seconds)
        wall_ratio, cpu_ratio = seconds / tokenizer_seconds
        print(f"predict takes {wall_ratio:.2f} times as long, and {cpu_ratio:.2f} times the CPU time")


if __name__ == "__main__":
    main()
