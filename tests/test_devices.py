"""The choice of device and precision, with mocked `torch.cuda` functions."""

import logging
import sys

import pytest
import torch
import toy

from xnli_tta.core.devices import choose_device_type, choose_precision
from xnli_tta.errors import InputError
from xnli_tta.runtime.trainer import build_trainer


def simulate_gpu(monkeypatch, capability, is_available=True, architectures=("sm_75", "sm_80", "sm_90a", "sm_120")):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Test GPU")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability[0] >= 8)


@pytest.mark.parametrize(("capability", "training_precision"), [((7, 5), "16-mixed"), ((8, 9), "bf16-mixed")])
def test_gpu_defaults_to_half_precision(monkeypatch, capability, training_precision):
    simulate_gpu(monkeypatch, capability)
    assert choose_precision(choose_device_type(), training=True) == training_precision
    assert choose_precision(choose_device_type(), training=False) == "16-mixed"


@pytest.mark.parametrize(("capability", "build"), [((6, 0), "cu126"), ((7, 0), "cu126"), ((13, 0), "newest CUDA")])
def test_unsupported_gpu_names_the_build_to_install(monkeypatch, capability, build):
    simulate_gpu(monkeypatch, capability)
    with pytest.raises(InputError, match=f"no kernels for the Test GPU.*{build}"):
        choose_device_type()
    assert choose_device_type("cpu") == "cpu"


def test_ptx_supports_later_gpus(monkeypatch):
    simulate_gpu(monkeypatch, (13, 0), architectures=["sm_120", "compute_120"])
    assert choose_device_type() == "cuda"


def test_old_driver_is_an_error_only_if_a_gpu_was_requested(monkeypatch, caplog):
    simulate_gpu(monkeypatch, (8, 0), is_available=False)
    with pytest.raises(InputError, match=r"driver.*cu126"):
        choose_device_type("gpu")
    assert choose_device_type() == "cpu"
    assert "cu126" in caplog.text


def test_notebook_in_a_slurm_allocation_runs_on_one_device(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "4")
    monkeypatch.setenv("SLURM_JOB_NAME", "jupyter")
    with pytest.raises(InputError, match="SLURM_NTASKS is 4"):
        build_trainer(toy.TRAINER_OPTIONS)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert build_trainer(toy.TRAINER_OPTIONS).world_size == 1


def test_spawn_strategy_is_rejected():
    with pytest.raises(InputError, match=r"--trainer\.strategy ddp"):
        build_trainer(toy.TRAINER_OPTIONS | {"strategy": "ddp_spawn", "devices": 2})


def test_commands_log_device_precision_and_engine(run_command, encoder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "xnli_tta")
    rows_path = toy.write_csv(tmp_path / "rows.csv", toy.generate_english_rows(60))
    precision_flags = ["--trainer.precision", "32-true"]
    run_command(
        "fit",
        "--model.name",
        encoder,
        "--data.train",
        rows_path,
        "--trainer.max_steps",
        1,
        "--out",
        "fit",
        *precision_flags,
    )
    run_command(
        "predict",
        "--checkpoint",
        "fit",
        "--input",
        rows_path,
        "--output",
        "out.csv",
        "--views",
        "none",
        *precision_flags,
    )
    assert [message for message in caplog.messages if " on cpu " in message] == [
        "Training on cpu (threads: 1) in 32-true, with the fused encoder.",
        "Scoring on cpu (threads: 1) in float32, with the fused encoder.",
    ]


def test_model_error_is_not_attributed_to_trainer_options(run_command, encoder, tmp_path, monkeypatch):
    def raise_value_error(*_):
        raise ValueError("bad shape")

    monkeypatch.setattr("xnli_tta.model.classifier.Classifier.forward", raise_value_error)
    flags = [
        "fit",
        "--model.name",
        encoder,
        "--data.train",
        toy.write_csv(tmp_path / "rows.csv", toy.generate_english_rows(60)),
    ]
    with pytest.raises(ValueError, match=r"^bad shape"):
        run_command(*flags)
    assert "--trainer: " in run_command(*flags, "--trainer.val_check_interval", 99, status=2)
