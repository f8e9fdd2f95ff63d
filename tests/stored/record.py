"""Record what a release stores, with the outputs that it computes from those files.

    PYTHONPATH=RELEASE/src:tests python tests/stored/record.py /tmp/version_1

Runs store absolute paths, so record into a directory with a neutral name, and then move it here. Never edit or
re-record a version that is already here.
"""

import gzip
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import toy

from xnli_tta import cli
from xnli_tta.model.classifier import Classifier
from xnli_tta.training.module import FineTuner
from xnli_tta.translation.checks import Output
from xnli_tta.translation.models import Pool

INTERRUPT_STEP = 25
TRAINER = "--trainer.accelerator cpu --trainer.precision 32-true"
FIT = (
    "fit --model.name initial --model.dropout 0 --data.train train.csv --data.class_weights --data.batch_size 16 "
    f"--optimizer.lr 1e-2 --trainer.max_epochs 3 {TRAINER}"
)
TTA_TEST = f"tta-test --checkpoint stock --data.test test.csv --data.validation validation.csv {TRAINER}"
SERVICE_SOURCE = '''"""A translator that works only while recording. Its bytes are part of the cache key."""

import os


def translate(texts, source, target):
    assert os.environ.get("RECORD_STORED_FORMATS"), "The cache is not warm."
    return [" ".join(word.removeprefix(source) for word in text.split()) for text in texts]
'''


def run_command(line, expected_status=0):
    assert cli.run(line.split()) == expected_status, line


def corrupt_cues(translations, seed):
    """Replace some class cues, so that the views disagree and the aggregator's weights matter."""
    generator = random.Random(seed)
    corrupted = []
    for row in translations:
        cue, _, remainder = row["hypothesis"].partition(" ")
        if generator.random() < 0.3:
            cue = generator.choice(list(toy.CUES.values()))
        corrupted.append(row | {"hypothesis": f"{cue} {remainder}"})
    return corrupted


def write_inputs():
    test_rows, test_translations = toy.foreign(24, ["sw", "fr"], start=600)
    validation_rows, validation_translations = toy.foreign(120, ["sw", "fr"], start=900)
    toy.write_csv(Path("train.csv"), toy.english(300))
    toy.write_csv(Path("english.csv"), toy.english(12, start=1200))
    toy.write_csv(Path("test.csv"), test_rows)
    toy.write_csv(Path("validation.csv"), validation_rows)
    for seed, name in enumerate(["first.csv", "second.csv"]):
        toy.write_csv(Path(name), corrupt_cues(test_translations + validation_translations, seed))


def interrupt_training(module, *_):
    if module.global_step == INTERRUPT_STEP:
        signal.raise_signal(signal.SIGTERM)


def record_models():
    toy.save_tiny_model(Path("initial"), classes=toy.CLASSES, hidden_size=16, intermediate_size=32)
    run_command(f"{FIT} --out stock")
    with mock.patch.object(FineTuner, "on_train_batch_end", interrupt_training):
        try:
            run_command(f"{FIT} --out interrupted", 128 + signal.SIGTERM)
        except SystemExit as exit_request:
            assert exit_request.code == 128 + signal.SIGTERM
    run_command(f"{FIT} --model.head bilstm --model.batch_norm --out bilstm_fit")
    classifier = Classifier.load("bilstm_fit")
    with torch.no_grad():
        for weight in classifier.head.pool.parameters():  # quantized, 600 kB compress to a sixth
            weight.copy_((weight * 16).round() / 16)
    classifier.export(Path("bilstm"), 64)
    shutil.rmtree("bilstm_fit")
    checkpoints = {"stock": "stock", "bilstm": "bilstm", "interrupted": "interrupted/last.ckpt"}
    for name, checkpoint in checkpoints.items():
        run_command(
            f"predict --checkpoint {checkpoint} --views none --input english.csv --data.language en {TRAINER} "
            f"--output expected/{name}.csv"
        )
    head_path = Path("bilstm/head.safetensors")
    Path(f"{head_path}.gz").write_bytes(gzip.compress(head_path.read_bytes(), mtime=0))
    head_path.unlink()


def record_runs():
    for name, translations in {"run": "first.csv", "run_two_files": "first.csv,second.csv"}.items():
        run_command(f"{TTA_TEST} --translations {translations} --out {name}")
        predict = f"predict --aggregator {name} --input test.csv --translations {translations} {TRAINER}"
        run_command(f"{predict} --output expected/{name}.csv")
        run_command(f"{predict} --adaptive --output expected/{name}_adaptive.csv")


def translate_without_weights(pool, card, device, sentences, prompt, beams):
    texts = [" ".join(word[2:] for word in sentence.split()) for sentence in sentences]
    return [Output([text] * beams, [False] * beams, [0.0] * beams) for text in texts]


def record_translations():
    Path("stored_service.py").write_text(SERVICE_SOURCE)
    run_command(f"translate --input test.csv --translator stored_service:translate --output translated.csv {TRAINER}")
    run_command(
        f"predict --checkpoint stock --input test.csv --translations translated.csv {TRAINER} "
        "--output expected/translated.csv"
    )
    Path("marian").mkdir()  # without weights, so that only the cache can supply its translations
    Path("marian/config.json").write_text(json.dumps({"model_type": "marian"}))
    Path("marian/vocab.json").write_text(json.dumps({">>en<<": 0, ">>de<<": 1}))
    with mock.patch.object(Pool, "translate", translate_without_weights):
        run_command(f"translate --input test.csv --translator marian/ --output expected/marian.csv {TRAINER}")


def record_release(output_directory):
    (output_directory / "expected").mkdir(parents=True)
    os.chdir(output_directory)
    os.environ |= {"XNLI_TTA_CACHE": "cache", "WANDB_MODE": "disabled", "RECORD_STORED_FORMATS": "1"}
    write_inputs()
    record_models()
    record_runs()
    record_translations()
    for path in [*Path().glob("*/wandb"), *Path().glob("__pycache__")]:
        shutil.rmtree(path)
    for path in Path().glob("*/.lock"):
        path.unlink()


if __name__ == "__main__":
    record_release(Path(sys.argv[1]))
