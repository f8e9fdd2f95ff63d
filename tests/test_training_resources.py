"""Training within a GPU's memory and a SLURM job's time limit."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toy
import transformers
from hooks import build_callback_config

from xnli_tta.commands.fit import fit
from xnli_tta.errors import Interrupted
from xnli_tta.model.classifier import Classifier
from xnli_tta.options import FitData, ModelOptions
from xnli_tta.training.initialization import choose_accumulation


def test_accumulation_depends_on_the_smallest_gpu_memory(monkeypatch):
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
    classifier = Classifier(model, toy.build_tiny_tokenizer("bert"))
    gpu_memory_gib = [80, 8, 2]
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=gpu_memory_gib[index] << 30)
    )
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    accumulation_steps = []
    for device_ids in ([0], [1], [2], [0, 2]):
        trainer = SimpleNamespace(
            strategy=strategy, device_ids=device_ids, world_size=len(device_ids), precision="bf16-mixed"
        )
        accumulation_steps.append(choose_accumulation(trainer, classifier, batch_size=32, max_length=512))
    assert accumulation_steps == [1, 2, 32, 16]


@pytest.mark.parametrize(
    ("signal_number", "overwrite", "expected_call"),
    [(signal.SIGUSR1, False, "requeue 17 fit/last.ckpt"), (signal.SIGUSR1, True, ""), (signal.SIGTERM, False, "")],
)
def test_slurm_job_is_requeued_after_saving(encoder, tmp_path, monkeypatch, signal_number, overwrite, expected_call):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" fit/*.ckpt > call.txt\n')
    Path("scontrol").chmod(0o755)
    Path("call.txt").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("TEST_SIGNAL_AFTER", "1")
    monkeypatch.setenv("TEST_SIGNAL", str(int(signal_number)))
    data_options = FitData(train=toy.write_csv(Path("train.csv"), toy.generate_english_rows(60)))
    trainer_options = toy.TRAINER_OPTIONS | {"callbacks": [build_callback_config("SendSignal")]}
    with pytest.raises(Interrupted):
        fit(ModelOptions(name=encoder), data_options, trainer=trainer_options, out="fit", overwrite=overwrite)
    assert Path("call.txt").read_text().strip() == expected_call
