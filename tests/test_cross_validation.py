"""`fit --folds`."""

from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import toy
from fitting import compute_test_accuracy, fit_rows
from hooks import Collapse, build_callback_config
from safetensors.torch import load_file

from xnli_tta import InputError
from xnli_tta.model.classifier import Classifier


@pytest.mark.parametrize("previous_fold_count", [None, 3])
def test_previous_run_is_replaced_only_after_training_starts(fit_directory, previous_fold_count):
    run_fit = partial(fit_rows, fit_directory, toy.generate_english_rows(120, start=5000), optimizer={"lr": 1e-5})
    run_fit(trainer={"max_epochs": 1}, folds=previous_fold_count)
    paths = [path for path in Path("out").rglob("*.*") if path.is_file() and "wandb" not in path.parts]
    previous_contents = [path.read_bytes() for path in paths]
    with pytest.raises(InputError, match="val_check_interval"):
        run_fit(trainer={"val_check_interval": 500}, folds=2, overwrite=True)
    assert [path.read_bytes() for path in paths] == previous_contents
    metrics = run_fit(trainer={"max_epochs": 1}, folds=2, overwrite=True)
    assert sorted(map(str, Path("out").rglob("model"))) == ["out/folds/1/model", "out/folds/2/model"]
    assert run_fit(trainer={"max_epochs": 1}, folds=2) == metrics


def test_frozen_encoder_encodes_each_example_once_across_epochs_and_folds(encoder):
    run_fit = partial(fit_rows, encoder, 300, model={"schedule": "frozen", "head": "cnn"}, folds=3)
    with mock.patch.object(Classifier, "encode_inputs", autospec=True, side_effect=Classifier.encode_inputs) as spy:
        metrics = run_fit()
    assert sum(len(call.args[1]["input_ids"]) for call in spy.call_args_list) == 300
    assert len(metrics["f1"]["folds"]) == 3
    assert metrics["accuracy"]["mean"] == pytest.approx(np.mean(metrics["accuracy"]["folds"]))
    assert metrics["accuracy"]["mean"] > 0.9
    assert compute_test_accuracy("out") > 0.9
    initial_weights = load_file(Path(encoder, "model.safetensors"))
    final_weights = load_file("out/folds/2/model/encoder/model.safetensors")
    torch.testing.assert_close(final_weights, initial_weights, atol=0, rtol=0)
    assert run_fit() == metrics


def test_collapsed_fold_is_included_in_the_mean_and_later_folds_still_train(encoder, monkeypatch):
    collapse_epochs = iter([0, 99])  # by fold; the second is never reached
    monkeypatch.setattr(Collapse, "on_fit_start", lambda self, *_: setattr(self, "epoch", next(collapse_epochs)))
    trainer = {"max_epochs": 6, "limit_val_batches": 0, "callbacks": [build_callback_config("Collapse", epoch=0)]}
    metrics = fit_rows(encoder, 600, trainer=trainer, folds=2)
    assert metrics["accuracy"]["folds"][0] == pytest.approx(1 / 3)
    assert metrics["model"] == "folds/2/model"
    assert not Path("out/folds/1/model").exists()
