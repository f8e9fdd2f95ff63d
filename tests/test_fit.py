"""The training loop of `fit`: its numerics, its outputs, and resuming."""

import json
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import transformers
from fitting import load_last_ckpt, load_last_weights, read_metrics
from hooks import build_callback_config, read_recorded_batches
from safetensors.torch import load_file

from xnli_tta.commands.fit import fit
from xnli_tta.errors import InputError, Interrupted
from xnli_tta.model.checkpoints import find_newest_checkpoint
from xnli_tta.model.classifier import Classifier
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions
from xnli_tta.runtime.trainer import AtomicCheckpointIO
from xnli_tta.training.batches import plan_epoch_steps
from xnli_tta.training.results import FitMetrics

HEAD_WEIGHT_NAME = "classifier.model.classifier.weight"


def fit_model(
    encoder, data, output_directory="out", model=None, optimizer=None, seed=0, overwrite=False, **trainer_options
):
    if "max_steps" not in trainer_options:
        trainer_options.setdefault("max_epochs", 2)
    return fit(
        ModelOptions(**{"name": encoder} | (model or {})),
        data,
        OptimizerOptions(**{"lr": 1e-3} | (optimizer or {})),
        trainer=toy.TRAINER_OPTIONS | trainer_options,
        seed=seed,
        out=output_directory,
        overwrite=overwrite,
    )


@pytest.fixture(scope="module")
def run_fit(encoder, tmp_path_factory):
    """Return `fit_model` bound to 61 training rows, which is four steps per epoch."""
    data_directory = tmp_path_factory.mktemp("data")
    train_path = toy.write_csv(data_directory / "train.csv", toy.generate_english_rows(61))
    validation_path = toy.write_csv(data_directory / "validation.csv", toy.generate_english_rows(30, start=900))
    return partial(fit_model, encoder, FitData(train=train_path, validation=validation_path, batch_size=16))


@pytest.fixture(scope="module", params=[1.0, 0.5], ids="val_check_interval={}".format)
def resumable_options(request):
    return {
        "optimizer": {"patience": 99},
        "max_epochs": 3,
        "val_check_interval": request.param,
        "callbacks": [build_callback_config("SendSignal")],
    }


@pytest.fixture(scope="module")
def uninterrupted_directory(run_fit, resumable_options, tmp_path_factory):
    return run_fit(str(tmp_path_factory.mktemp("uninterrupted") / "fit"), **resumable_options)


def test_transformers_loads_the_exported_model_with_class_names(fit_directory):
    pipeline = transformers.pipeline("text-classification", str(fit_directory / "model"), device="cpu")
    rows = toy.generate_english_rows(9, start=999)
    predictions = pipeline([{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows])
    assert [prediction["label"] for prediction in predictions] == [row["label"] for row in rows]
    assert read_metrics(fit_directory)["best"]["confusion"] == (20 * np.eye(3)).tolist()
    assert json.loads((fit_directory / "model/xnli_tta.json").read_text())["classes"] == toy.CLASSES


def test_ckpt_loads_without_its_fit_directory(fit_directory):
    Path("moved.ckpt").write_bytes((fit_directory / "last.ckpt").read_bytes())
    classifier = Classifier.load("moved.ckpt")
    assert classifier.classes == toy.CLASSES
    assert classifier.tokenizer.get_vocab() == Classifier.load(fit_directory).tokenizer.get_vocab()
    torch.testing.assert_close(classifier.model.classifier.weight, load_last_weights(fit_directory)[HEAD_WEIGHT_NAME])


def test_ckpt_has_the_stored_weight_and_callback_keys(fit_directory):
    actual = load_last_ckpt(fit_directory)
    expected = load_last_ckpt(Path(__file__).with_name("stored") / "version_1/stock")
    assert actual["callbacks"].keys() == expected["callbacks"].keys()
    assert "used_rows.weight" in actual["state_dict"]


def test_stored_metrics_round_trip_through_the_typed_record():
    expected = read_metrics(Path(__file__).with_name("stored") / "version_1/stock")
    del expected["format_version"]
    assert json.dumps(FitMetrics.from_dict(expected).to_dict()) == json.dumps(expected)


def test_steps_depend_on_seed_and_epoch_and_group_rows_by_length():
    lengths = np.random.default_rng(0).integers(5, 128, 5000)
    steps = plan_epoch_steps(lengths, 32, seed=1, epoch=0)
    row_order = np.concatenate(steps).tolist()
    assert sorted(row_order) == list(range(5000))
    assert sorted(map(len, steps)) == [8] + [32] * 156
    assert sum(lengths[row_indices].max() * len(row_indices) for row_indices in steps) < 1.05 * lengths.sum()
    assert row_order == np.concatenate(plan_epoch_steps(lengths, 32, seed=1, epoch=0)).tolist()
    assert row_order != np.concatenate(plan_epoch_steps(lengths, 32, seed=1, epoch=1)).tolist()
    assert row_order != np.concatenate(plan_epoch_steps(lengths, 32, seed=2, epoch=0)).tolist()


def test_training_uses_dropout_reshuffling_and_the_lr_schedule(run_fit, tmp_path):
    callbacks = [build_callback_config("RecordBatches", output_directory=str(tmp_path))]
    run_fit(optimizer={"warmup": 0.25}, callbacks=callbacks)
    batches = read_recorded_batches(tmp_path)
    assert all(batch["training"] for batch in batches)
    assert [batch["rows"] for batch in batches[:4]] != [batch["rows"] for batch in batches[4:]]
    assert [batch["lr"] * 6e3 for batch in batches] == pytest.approx([3, 6, 6, 5, 4, 3, 2, 1])


def test_seed_determines_the_weights(run_fit):
    weights = load_last_weights(run_fit("first", seed=1))
    same_seed_weights = load_last_weights(run_fit("same_seed", seed=1))
    different_seed_weights = load_last_weights(run_fit("different_seed", seed=2))
    torch.testing.assert_close(weights, same_seed_weights, atol=0, rtol=0)
    assert not torch.equal(weights[HEAD_WEIGHT_NAME], different_seed_weights[HEAD_WEIGHT_NAME])


def test_gradient_accumulation_does_not_change_the_weights(run_fit):
    options = {"model": {"dropout": 0.0}, "precision": "32-true"}
    baseline_directory = run_fit("baseline", **options)
    accumulated_directory = run_fit("accumulated", accumulate_grad_batches=3, **options)
    assert read_metrics(baseline_directory)["steps"] == read_metrics(accumulated_directory)["steps"] == 8
    toy.assert_same_training(baseline_directory, accumulated_directory)


def train_reference_model(model_directory):
    """Train with a plain transformers loop, on the batches of `run_fit`."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    encodings = [
        dict(tokenizer(row["premise"], row["hypothesis"]), labels=toy.CLASSES.index(row["label"]))
        for row in toy.generate_english_rows(61)
    ]
    lengths = np.array([len(encoding["input_ids"]) for encoding in encodings])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 8)
    for epoch in range(2):
        for row_indices in plan_epoch_steps(lengths, 16, 0, epoch):
            batch = tokenizer.pad([encodings[index] for index in row_indices], return_tensors="pt")
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model


def test_weights_equal_those_of_a_transformers_training_loop(run_fit):
    model_directory = toy.save_tiny_model(
        Path("initial"), classes=toy.CLASSES, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    optimizer_options = {"warmup": 0, "weight_decay": 0}
    actual = load_last_weights(
        run_fit(model={"name": model_directory}, optimizer=optimizer_options, precision="32-true")
    )
    for name, expected in train_reference_model(model_directory).state_dict().items():
        if "key.bias" not in name:  # its true gradient is zero, and Adam amplifies the rounding error
            torch.testing.assert_close(actual[f"classifier.model.{name}"], expected, atol=2e-5, rtol=0)


def test_gradients_are_clipped(run_fit):
    output_directory = run_fit(max_steps=1, gradient_clip_val=0.01)
    optimizer_state = load_last_ckpt(output_directory)["optimizer_states"][0]["state"]
    first_moment = torch.cat([entry["exp_avg"].flatten() for entry in optimizer_state.values()])
    assert first_moment.norm() == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert read_metrics(output_directory)["best"]["step"] == 1  # validated, although training ended mid-epoch


def test_frozen_embeddings_are_unchanged(run_fit, encoder):
    initial_weights = load_file(Path(encoder, "model.safetensors"))
    final_weights = load_file(run_fit(model={"freeze_embeddings": True}) / "model/model.safetensors")
    unchanged_names = [name for name, weight in initial_weights.items() if weight.equal(final_weights[f"bert.{name}"])]
    assert unchanged_names == ["embeddings.word_embeddings.weight"]


@pytest.mark.parametrize("family", ["xlm-roberta", "distilbert", "deberta-v2"])
def test_encoder_family_learns_with_its_built_in_head(family):
    data = FitData(train=toy.write_csv(Path("train.csv"), toy.generate_english_rows(900)))
    model_directory = toy.save_tiny_model(Path(family), family)
    output_directory = fit_model(model_directory, data, optimizer={"lr": 5e-3}, max_epochs=4)
    assert read_metrics(output_directory)["best"]["val/acc"] > 0.9
    assert Classifier.load(output_directory).classes == toy.CLASSES


def test_collapse_is_logged_stops_training_and_is_not_exported(run_fit, fit_directory, caplog):
    output_directory = run_fit(
        model={"name": str(fit_directory)},
        optimizer={"patience": 2},
        max_epochs=9,
        callbacks=[build_callback_config("Collapse", epoch=1)],
    )
    assert "every validation example one class" in caplog.text
    metrics = read_metrics(output_directory)
    assert metrics["steps"] == 12
    assert metrics["best"]["step"] == 4
    assert load_file(output_directory / "model/model.safetensors")["classifier.bias"].max() < 10


def test_run_that_collapses_in_the_first_epoch_exports_nothing(run_fit):
    with pytest.raises(InputError, match="collapsed to one class"):
        run_fit(callbacks=[build_callback_config("Collapse", epoch=0)])
    assert not Path("out/model").exists()


def test_diverged_model_is_not_exported(run_fit):
    with pytest.raises(InputError, match="diverged"):
        run_fit(optimizer={"lr": 1e30})
    assert not Path("out/model").exists()


def test_accuracy_is_micro_averaged_and_f1_is_macro_averaged(encoder):
    rows = toy.generate_english_rows(24, start=900)
    imbalanced_rows = [row for row in rows if row["label"] == "entailment"] + rows[1:3]
    data = FitData(
        train=toy.write_csv(Path("train.csv"), toy.generate_english_rows(9)),
        validation=toy.write_csv(Path("validation.csv"), imbalanced_rows),
    )
    callbacks = [build_callback_config("Collapse", epoch=0, bias=0.3)]
    best_metrics = read_metrics(fit_model(encoder, data, max_epochs=1, callbacks=callbacks))["best"]
    assert best_metrics["val/acc"] == pytest.approx(0.8)
    assert best_metrics["val/f1"] == pytest.approx(16 / 18 / 3)
    assert best_metrics["confusion"] == [[8, 0, 0], [1, 0, 0], [1, 0, 0]]


def load_epoch_loop_state(fit_directory):
    return load_last_ckpt(fit_directory)["loops"]["fit_loop"]["epoch_loop.state_dict"]


@pytest.mark.parametrize("step", [1, 2, 3, 4, 7, 11, 12])
def test_resumed_fit_equals_uninterrupted_fit(run_fit, resumable_options, uninterrupted_directory, monkeypatch, step):
    signal_number = signal.SIGTERM if step % 2 else signal.SIGINT
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as exception_info:
        patch.setenv("TEST_SIGNAL_AFTER", str(step))
        patch.setenv("TEST_SIGNAL", str(int(signal_number)))
        run_fit("resumed", **resumable_options)
    assert exception_info.value.code == 128 + signal_number
    assert load_last_ckpt("resumed")["global_step"] == step
    run_fit("resumed", **resumable_options)
    torch.testing.assert_close(load_last_weights("resumed"), load_last_weights(uninterrupted_directory), atol=0, rtol=0)
    assert read_metrics("resumed") == read_metrics(uninterrupted_directory)
    assert load_epoch_loop_state("resumed") == load_epoch_loop_state(uninterrupted_directory)


def test_finished_model_is_replaced_only_with_overwrite(run_fit):
    weights_path = run_fit() / "model/model.safetensors"
    Path("out/notes.txt").write_text("user content")
    modified_time = weights_path.stat().st_mtime_ns
    run_fit()
    with pytest.raises(InputError, match=r"--optimizer\.lr.*--overwrite"):
        run_fit(optimizer={"lr": 2e-3})
    for model_name in ("out", "out/last.ckpt"):
        with pytest.raises(InputError, match="would replace"):
            run_fit(model={"name": model_name}, overwrite=True)
    with pytest.raises(InputError, match="val_check_interval"):
        run_fit(val_check_interval=500, overwrite=True)
    assert weights_path.stat().st_mtime_ns == modified_time
    run_fit(optimizer={"lr": 2e-3}, overwrite=True)
    assert weights_path.stat().st_mtime_ns != modified_time
    assert Path("out/notes.txt").read_text() == "user content"


def test_rejected_trainer_options_do_not_reserve_the_output_directory(run_fit):
    invalid_options = [
        {"max_epochs": -1},
        {"max_steps": 0},
        {"limit_train_batches": 0.1},
        {"accumulate_grad_batches": 0},
        {"strategy": "ddp_spawn", "devices": 2},
    ]
    for options in invalid_options:
        with pytest.raises(InputError, match="--trainer"):
            run_fit(**options)
    assert read_metrics(run_fit(max_steps=-1, max_epochs=2))["steps"] == 8


def test_fast_dev_run_is_not_the_newest_checkpoint(run_fit):
    finished_directory = run_fit(None)
    run_fit(None, fast_dev_run=True)
    assert find_newest_checkpoint() == finished_directory


def test_each_run_identity_has_a_separate_default_directory(run_fit):
    output_directories = [run_fit(None, seed=seed, max_steps=1).as_posix() for seed in (0, 1, 0)]
    assert output_directories == ["checkpoints/tiny", "checkpoints/tiny-2", "checkpoints/tiny"]


def write_partially_and_fail(_, file):
    file.write(b"partial")
    raise PermissionError


def test_failed_save_raises_and_preserves_the_previous_ckpt(tmp_path, monkeypatch):
    (tmp_path / "last.ckpt").write_bytes(b"previous")
    monkeypatch.setattr(torch, "save", write_partially_and_fail)
    with pytest.raises(InputError, match="Cannot write"):
        AtomicCheckpointIO().save_checkpoint({}, tmp_path / "last.ckpt")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"last.ckpt": b"previous"}
