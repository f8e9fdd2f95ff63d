"""Callbacks that tests pass to a command through --trainer.callbacks."""

import json
import os
import signal
from pathlib import Path

import lightning as L

from xnli_tta.training.callbacks import SaveLast


class RecordBatches(L.Callback):
    """Appends each training batch's token ids to a file per rank."""

    def __init__(self, output_directory: str):
        self.output_directory = Path(output_directory)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        rows = zip(batch.inputs["input_ids"], batch.inputs["attention_mask"].bool(), batch.labels, strict=True)
        record = {
            "epoch": trainer.current_epoch,
            "rows": [ids[mask].tolist() for ids, mask, label in rows if label >= 0],
            "training": all(module.training for module in pl_module.classifier.modules()),
            "lr": trainer.callback_metrics["train/lr"].item(),
        }
        with (self.output_directory / f"batches-{trainer.global_rank}.jsonl").open("a") as file:
            print(json.dumps(record), file=file)


class SendSignal(L.Callback):
    """Sends TEST_SIGNAL to rank zero after TEST_SIGNAL_AFTER steps or chunks."""

    def send_signal(self, trainer, completed_count):
        if trainer.is_global_zero and str(completed_count) == os.environ.get("TEST_SIGNAL_AFTER"):
            os.kill(os.getpid(), int(os.environ["TEST_SIGNAL"]))

    def on_train_batch_end(self, trainer, *_):
        self.send_signal(trainer, trainer.global_step)

    def on_predict_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.send_signal(trainer, batch_idx + 1)


class Collapse(L.Callback):
    """From `epoch` on, makes the model predict the first class, with the logit `bias`."""

    def __init__(self, epoch: int, bias: float = 1000):
        self.epoch = epoch
        self.bias = bias

    def on_validation_start(self, trainer, pl_module):
        if trainer.current_epoch >= self.epoch:
            for weight in pl_module.classifier.model.classifier.parameters():
                weight.data.zero_()
            pl_module.classifier.model.classifier.bias.data[0] = self.bias


class SaveOften(L.Callback):
    """Makes `SaveLast` save before every step."""

    def on_train_batch_end(self, trainer, *_):
        save_callback = next(callback for callback in trainer.callbacks if isinstance(callback, SaveLast))
        save_callback.next_save_time = 0


class KillRankOne(L.Callback):
    def on_predict_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def build_callback_config(name, **arguments):
    return {"class_path": f"hooks.{name}", "init_args": arguments}


def read_recorded_batches(directory):
    paths = sorted(directory.glob("batches-*"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
