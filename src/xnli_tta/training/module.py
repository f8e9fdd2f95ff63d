"""The LightningModule for fine-tuning."""

import logging
import math
from dataclasses import replace
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn

from xnli_tta.core.devices import describe_device, disable_cudnn_attention, get_compute_dtype
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.encoder import has_fast_path
from xnli_tta.model.state_keys import register_stored_name
from xnli_tta.model.tokens import Inputs
from xnli_tta.options import OptimizerOptions, Schedule
from xnli_tta.training.batches import Batch
from xnli_tta.training.datamodule import TrainingData
from xnli_tta.training.embedding_subset import EmbeddingSubset
from xnli_tta.training.encoder_cache import EncoderOutputCache
from xnli_tta.training.losses import OBJECTIVES
from xnli_tta.training.recipe import choose_head_lr
from xnli_tta.training.results import METRIC_PREFIXES

log = logging.getLogger(__name__)


class FineTuner(L.LightningModule):
    """Logs `train/loss`, `train/lr`, `val/loss`, `val/acc` and `val/f1`, and stores the last confusion matrix.

    `classifier.task` selects the loss and the metrics.
    """

    trainer: Any
    class_weights: torch.Tensor | None

    def __init__(
        self,
        classifier: Classifier,
        optimizer: OptimizerOptions = OptimizerOptions(),
        seed: int = 0,
        schedule: Schedule = "full",
        class_weights: torch.Tensor | None = None,
        encoder_cache: EncoderOutputCache | None = None,
    ) -> None:
        super().__init__()
        self.classifier = classifier
        self.options = optimizer
        self.head_lr = choose_head_lr(optimizer, classifier.head.name if classifier.head else "cls", schedule)
        self.seed = seed
        self.frozen_epochs = {"full": 0, "head-first": optimizer.head_epochs, "frozen": math.inf}[schedule]
        self.encoder_cache = encoder_cache or EncoderOutputCache()
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.objective = OBJECTIVES[classifier.task.name]
        self.validation_metrics: Any = nn.ModuleList(
            self.objective.build_metrics(len(classifier.classes)) for _ in METRIC_PREFIXES
        )
        self.confusion: list[list[int]] = []  # [true class, predicted class]
        self.embedding_subset: EmbeddingSubset | None = None
        register_stored_name(self, "embedding_subset", "used_rows")
        if schedule == "frozen":
            for name, weight in classifier.model.base_model.named_parameters():
                if not name.startswith("pooler."):  # BERT's pooler is the dense layer of its built-in head
                    weight.requires_grad_(False)

    @property
    def is_frozen(self) -> bool:
        return self.current_epoch < self.frozen_epochs

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self.classifier.metadata = replace(self.classifier.metadata, class_weights=self.class_weights is not None)
        self.train()  # transformers loads models in eval mode, and the Trainer would leave dropout disabled
        datamodule = self.trainer.datamodule
        if isinstance(datamodule, TrainingData) and EmbeddingSubset.supports_model(self.classifier.model):
            tokens = datamodule.training_set.tokens
            token_ids = np.union1d(tokens.columns["input_ids"], [tokens.pad_id])
            self.embedding_subset = EmbeddingSubset(self.classifier.model.get_input_embeddings(), token_ids)

    def write_embeddings(self) -> None:
        """Copy the trained embedding rows into the classifier. Call this before using it outside a training step."""
        if self.embedding_subset:
            self.embedding_subset.update_table(self.classifier.model.get_input_embeddings())

    def teardown(self, stage: str) -> None:
        self.encoder_cache.release_model()  # the next fold shares the cache, and must not use these weights
        if self.embedding_subset:
            self.write_embeddings()
            self.embedding_subset.hook.remove()
            self.classifier.model.get_input_embeddings().requires_grad_(True)
            self.embedding_subset = None

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.compute_logits(batch.inputs)

    def compute_logits(self, inputs: Inputs) -> torch.Tensor:
        if self.is_frozen:
            dtype = get_compute_dtype(self.trainer.precision)
            states, mask = self.encoder_cache.encode_inputs(self.classifier, inputs, dtype)
            return self.classifier.classify_states(states, mask).float()
        with disable_cudnn_attention(self.device):
            return self.classifier(inputs).float()

    def compute_loss(self, inputs: Inputs, targets: torch.Tensor) -> torch.Tensor:
        return self.objective.compute_loss(self.compute_logits(inputs), targets, self.class_weights)

    def on_train_start(self) -> None:
        backend = "the fused encoder" if has_fast_path(self.classifier.model) else "transformers' forward pass"
        log.info("Training on %s in %s, with %s.", describe_device(self.device), self.trainer.precision, backend)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Seed dropout from the epoch, `batch_idx` and the rank, so that a resumed run draws the same masks."""
        entropy = [self.seed, self.current_epoch, batch_idx, self.global_rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        if self.device.type == "cuda":  # torch.manual_seed would seed every backend and device on each step
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        loss = self.compute_loss(batch.inputs, batch.labels) * batch.weight
        # prog_bar, sync_dist and a Python number would each synchronise the GPU on every step.
        is_logged_step = (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0
        logged_loss = self.trainer.strategy.reduce(loss.detach().clone()) if is_logged_step else loss
        self.log("train/loss", logged_loss, batch_size=1)
        self.log("train/lr", torch.tensor(self.trainer.optimizers[0].param_groups[0]["lr"]), batch_size=1)
        return loss

    def on_validation_start(self) -> None:
        self.write_embeddings()

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_metrics[dataloader_idx].add_batch(self(batch), batch.labels)

    def on_validation_epoch_end(self) -> None:
        for prefix, loader_metrics in zip(METRIC_PREFIXES, self.validation_metrics, strict=True):
            metrics = loader_metrics.pop_metrics()
            if not metrics:
                continue
            confusion = metrics.pop("confusion")
            is_validation_set = prefix == "val/"
            if is_validation_set:
                self.confusion = confusion.tolist()
            scores = {prefix + name: value for name, value in metrics.items()}
            # torchmetrics has already summed over ranks, so the mean over ranks is a no-op.
            self.log_dict(scores, prog_bar=is_validation_set, sync_dist=True)

    def configure_optimizers(self) -> Any:
        linear_weights = {module.weight for module in self.modules() if isinstance(module, nn.Linear)}
        trainable_weights = [weight for weight in self.parameters() if weight.requires_grad]
        parameter_groups: list[dict[str, Any]] = [
            {"params": [weight for weight in trainable_weights if weight in linear_weights]},
            {"params": [weight for weight in trainable_weights if weight not in linear_weights], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            parameter_groups,
            lr=1.0,  # the scheduler's factor is the learning rate itself
            weight_decay=self.options.weight_decay,
            # Under float16 a fused step unscales the gradients itself, too late for clipping.
            fused=None if self.trainer.precision == "16-mixed" else True,
        )
        step_count = self.trainer.estimated_stepping_batches
        frozen_step_count = min(step_count, self._count_frozen_steps())
        # LambdaLR would save the attributes of any callable but a plain function in last.ckpt.
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self._compute_lr(step, frozen_step_count, step_count)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _count_frozen_steps(self) -> float:
        if not self.frozen_epochs:
            return 0.0
        self.trainer.fit_loop.setup_data()  # with max_steps alone, the Trainer has not counted the batches yet
        steps_per_epoch = math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)
        return self.frozen_epochs * steps_per_epoch

    def _compute_lr(self, step: int, frozen_step_count: float, step_count: float) -> float:
        """Return the learning rate at `step`. The frozen and unfrozen phases each have a warm-up and a decay."""
        warmup_share = self.options.warmup
        if step < frozen_step_count:
            return self.head_lr * compute_lr_factor(step, frozen_step_count, warmup_share)
        unfrozen_step_count = step_count - frozen_step_count
        return self.options.lr * compute_lr_factor(step - frozen_step_count, unfrozen_step_count, warmup_share)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning rejects clipping for a fused optimiser in mixed precision, even without loss scaling.
        if not gradient_clip_val:
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(weights, gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(weights, gradient_clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.write_embeddings()  # the checkpoint's tensors share storage with the model's
        checkpoint["xnli_tta"] = self.classifier.serialize_metadata()
        checkpoint["xnli_tta"]["accumulate"] = self.trainer.accumulate_grad_batches


def compute_lr_factor(step: float, step_count: float, warmup_share: float) -> float:
    """Return the factor of a linear warm-up that is followed by a linear decay to zero."""
    warmup_step_count = round(step_count * warmup_share)
    if step < warmup_step_count:
        return (step + 1) / warmup_step_count
    return max(0.0, (step_count - step) / max(1, step_count - warmup_step_count))
