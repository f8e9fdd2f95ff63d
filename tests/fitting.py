"""Helpers for tests that run `fit` on the toy task."""

import json
from pathlib import Path

import numpy as np
import torch
import toy

from xnli_tta import Predictor
from xnli_tta.commands.fit import fit
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions

TEST_ROWS = toy.generate_english_rows(30, start=3000)
TEST_PAIRS = [(row["premise"], row["hypothesis"]) for row in TEST_ROWS]


def fit_rows(model_name, rows, out="out", model=None, data=None, optimizer=None, trainer=None, **fit_arguments):
    """Fit on `rows`, which is a list or a count of English rows, and return the content of metrics.json."""
    if isinstance(rows, int):
        rows = toy.generate_english_rows(rows)
    output_directory = fit(
        ModelOptions(name=str(model_name), **(model or {})),
        FitData(train=toy.write_csv(Path("train.csv"), rows), **(data or {})),
        OptimizerOptions(**{"lr": 5e-3, "head_lr": 2e-2} | (optimizer or {})),
        toy.TRAINER_OPTIONS | (trainer or {}),
        out=out,
        **fit_arguments,
    )
    return read_metrics(output_directory)


def read_metrics(fit_directory):
    return json.loads(Path(fit_directory, "metrics.json").read_text())


def load_last_ckpt(fit_directory):
    return torch.load(Path(fit_directory, "last.ckpt"), weights_only=True)


def load_last_weights(fit_directory):
    return load_last_ckpt(fit_directory)["state_dict"]


def compute_test_accuracy(checkpoint):
    predictions = Predictor(checkpoint, views="none")(TEST_PAIRS)
    return np.mean([prediction.label == row["label"] for prediction, row in zip(predictions, TEST_ROWS, strict=True)])
