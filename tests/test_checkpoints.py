"""A checkpoint's metadata, integrity and loading, and the selection of the newest checkpoint."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import transformers
from hooks import Collapse, build_callback_config
from safetensors.torch import load_file

from xnli_tta.commands.fit import fit
from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import find_checkpoint, find_newest_checkpoint
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import Scorer
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions

STORED_FIT_DIRECTORY = Path(__file__).with_name("stored") / "version_1/stock"


def fit_toy_model(encoder, output_directory=None, optimizer_options=None, **trainer_options):
    data = FitData(train=toy.write_csv(Path("train.csv"), toy.generate_english_rows(60)))
    return fit(
        ModelOptions(name=encoder),
        data,
        optimizer_options or OptimizerOptions(),
        toy.TRAINER_OPTIONS | trainer_options,
        out=output_directory,
    )


def test_fit_records_its_training_metadata(encoder):
    rows = [{"text": f"the cat {index}", "label": "rare" if index % 4 == 0 else "common"} for index in range(48)]
    train_path = toy.write_csv(Path("train.csv"), rows[:40])
    data = FitData(train=train_path, validation=toy.write_csv(Path("validation.csv"), rows[40:42]), class_weights=True)
    output_directory = fit(ModelOptions(name=encoder), data, trainer=toy.TRAINER_OPTIONS | {"max_steps": 1}, out="fit")
    for name in ("model", "last.ckpt"):
        checkpoint = find_checkpoint((output_directory / name).rename(f"moved-{name}"))
        assert checkpoint.class_shares == {"rare": 0.25, "common": 0.75}
        assert (checkpoint.class_weights, checkpoint.selection_metric, checkpoint.input_kind) == (True, "f1", "single")


def test_outputs_with_one_name_sum_their_shares_and_probabilities():
    checkpoint = find_checkpoint(STORED_FIT_DIRECTORY)
    merged_checkpoint = checkpoint.rename_classes("yes,no,No")
    assert merged_checkpoint.class_shares == pytest.approx({"yes": 1 / 3, "no": 2 / 3})
    pairs = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(6)]
    original_logits = Scorer(Classifier.load(checkpoint), torch.float32).score_texts(pairs).logits
    merged_logits = Scorer(Classifier.load(merged_checkpoint), torch.float32).score_texts(pairs).logits
    np.testing.assert_allclose(np.exp(merged_logits), np.exp(original_logits) @ [[1, 0], [0, 1], [0, 1]], rtol=1e-5)


def test_export_with_an_inherited_problem_type_still_loads():
    config_path = Path(shutil.copytree(STORED_FIT_DIRECTORY / "model", "model"), "config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"problem_type": "regression"}))
    assert Classifier.load("model").classes == toy.CLASSES


def test_flipped_byte_in_a_ckpt_is_rejected_or_changes_no_weight():
    content = (STORED_FIT_DIRECTORY / "last.ckpt").read_bytes()
    expected = Classifier.load(STORED_FIT_DIRECTORY / "last.ckpt").compute_fingerprint()
    rejection_count = 0
    for offset in np.random.default_rng(0).integers(len(content), size=40):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 0xFF
        Path(f"{offset}.ckpt").write_bytes(corrupt_content)
        try:
            assert Classifier.load(f"{offset}.ckpt").compute_fingerprint() == expected
        except InputError as error:
            rejection_count += "corrupt" in str(error)
    assert rejection_count > 20


@pytest.fixture
def bin_weights():
    """Copy the stored model to model/, delete its safetensors file, and return the weights."""
    weights_path = Path(shutil.copytree(STORED_FIT_DIRECTORY / "model", "model"), "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(weights_path).items()}
    weights_path.unlink()
    return weights


def test_zip_format_bin_loads(bin_weights):
    torch.save(bin_weights, "model/pytorch_model.bin")
    assert Classifier.load("model").compute_fingerprint() == Classifier.load(STORED_FIT_DIRECTORY).compute_fingerprint()


def test_legacy_bin_is_rejected_without_unpickling(bin_weights, monkeypatch):
    torch.save(bin_weights, "model/pytorch_model.bin", _use_new_zipfile_serialization=False)
    monkeypatch.delattr(torch, "load")
    with pytest.raises(InputError, match=r"before 1\.6.*model\.safetensors"):
        Classifier.load("model")


def test_loading_prints_nothing_and_preserves_the_host_logging_settings(encoder, capsys):
    transformers.logging.set_verbosity_info()
    transformers.logging.enable_progress_bar()
    try:
        capsys.readouterr()
        Classifier.for_training(encoder, toy.CLASSES)
        assert capsys.readouterr().err == ""
        assert transformers.logging.get_verbosity() == transformers.logging.INFO
        assert not transformers.logging.tqdm([]).disable
    finally:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()


@pytest.mark.parametrize("trainer_limit", [{"max_steps": 1}, {"limit_train_batches": 1, "max_epochs": 1}])
def test_smoke_test_is_not_the_newest_checkpoint(trainer_limit):
    smoke_test_directory = fit_toy_model(str(STORED_FIT_DIRECTORY), **trainer_limit)
    with pytest.raises(InputError, match=f"only smoke tests.*--checkpoint {smoke_test_directory}"):
        find_newest_checkpoint()
    shutil.copytree(STORED_FIT_DIRECTORY, "checkpoints/older")
    os.utime("checkpoints/older/metrics.json", (0, 0))
    assert find_newest_checkpoint() == Path("checkpoints/older")


@pytest.mark.parametrize("collapse_epoch", [0, 1, 2])
def test_short_run_that_collapsed_exports_no_one_class_model(encoder, monkeypatch, collapse_epoch):
    """At the remaining validations the model predicts one class too, but with an untrained model's loss."""

    def set_bias(callback, trainer, *_):
        callback.bias = 1000 if trainer.current_epoch == collapse_epoch else 0.3

    monkeypatch.setattr(Collapse, "on_train_epoch_start", set_bias)
    with pytest.raises(InputError, match="collapsed to one class"):
        fit_toy_model(encoder, "fit", max_epochs=3, callbacks=[build_callback_config("Collapse", epoch=0)])
    assert not Path("fit/model").exists()


def test_one_class_model_with_low_loss_is_collapsed_after_a_high_learning_rate(encoder):
    callbacks = [build_callback_config("Collapse", epoch=0, bias=0.3)]
    with pytest.raises(InputError, match="collapsed to one class"):
        fit_toy_model(encoder, "fit", OptimizerOptions(lr=1), max_steps=2, callbacks=callbacks)
    assert not Path("fit/model").exists()
