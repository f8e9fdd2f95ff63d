"""Building the Trainer and the classifier of a `fit`, and choosing its length limit."""

import math

import lightning as L
import numpy as np
import torch

from xnli_tta.core.devices import get_compute_dtype
from xnli_tta.data.examples import get_texts
from xnli_tta.errors import InputError
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.heads import BUILT_IN_HEADS
from xnli_tta.runtime.trainer import build_trainer
from xnli_tta.training.recipe import Recipe
from xnli_tta.training.splits import Splits

DEFAULT_MAX_LENGTH = 128
LENGTH_QUANTILE = 0.99  # of the token counts of a user's texts
LENGTH_SAMPLE_SIZE = 5000
CPU_TOKEN_BUDGET = 4096  # per forward pass and device
DEFAULT_TOKEN_BUDGET = 16_384  # on a device whose memory size is unknown
BYTES_PER_WEIGHT = 18  # float32 weights, gradients and Adam's two moments, and a 16-bit copy
ACTIVATIONS_PER_UNIT = 24  # the values saved for the backward pass, per token, layer and hidden unit
USABLE_MEMORY_SHARE = 0.8


def build_checked_trainer(recipe: Recipe, row_count: int) -> L.Trainer:
    """Build a Trainer, and raise InputError if its limits or its precision are incompatible with `recipe`."""
    trainer = build_trainer(recipe.get_trainer_options(row_count), training=True)
    limits = [limit for limit in (trainer.max_steps, trainer.max_epochs) if limit not in (None, -1)]
    if not limits or not all(limits) or not trainer.limit_train_batches:
        raise InputError(
            "--trainer.max_epochs or max_steps, and limit_train_batches, must be above 0 for the learning rate "
            f"schedule. They are {trainer.max_epochs}, {trainer.max_steps} and {trainer.limit_train_batches}."
        )
    model_options = recipe.model
    if model_options.schedule == "head-first":
        _require_unfrozen_steps(recipe, trainer, row_count)
    needs_float32_weights = model_options.head != "cls" or model_options.schedule != "full"
    if needs_float32_weights and trainer.precision in ("bf16-true", "16-true", "64-true"):
        raise InputError(
            f"--model.head {model_options.head} with --model.schedule {model_options.schedule} needs float32 weights, "
            f"but --trainer.precision is {trainer.precision}. Use 32-true or a mixed precision."
        )
    return trainer


def _require_unfrozen_steps(recipe: Recipe, trainer: L.Trainer, row_count: int) -> None:
    head_epochs = recipe.optimizer.head_epochs
    frozen_step_count = head_epochs * math.ceil(row_count / recipe.data.batch_size)
    if 0 < (trainer.max_epochs or 0) <= head_epochs or 0 < trainer.max_steps <= frozen_step_count:
        raise InputError(
            f"Training would end within --optimizer.head_epochs {head_epochs} ({frozen_step_count} steps), before "
            "the encoder is unfrozen. Increase --trainer.max_epochs or --trainer.max_steps."
        )


def load_classifier(recipe: Recipe) -> Classifier:
    model_options = recipe.model
    classifier = Classifier.for_training(
        recipe.checkpoint, recipe.datasets.classes, model_options.head, model_options.batch_norm
    )
    model = classifier.model
    model_type = model.config.model_type
    if model_options.schedule != "full" and model_options.head == "cls" and model_type not in BUILT_IN_HEADS:
        raise InputError(
            f"--model.schedule {model_options.schedule} on a {model_type} encoder needs "
            "--model.head mean, bilstm or cnn."
        )
    if model_options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(
                f"transformers has no gradient checkpointing for {model_type} models. "
                "Remove --model.gradient_checkpointing."
            )
        enable_checkpointing = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable_checkpointing({"use_reentrant": False})
        # Only reentrant checkpointing needs input gradients, and they would backpropagate through a frozen encoder.
        model.disable_input_require_grads()
    if model_options.freeze_embeddings:
        if classifier.vocabulary_size is None:
            raise InputError(f"{model_type} models have no word embeddings. Remove --model.freeze_embeddings.")
        model.get_input_embeddings().requires_grad_(False)
    if model_options.dropout is not None:
        classifier.set_dropout(model_options.dropout)
    if not model_options.token_types:
        classifier.drop_token_types()
    return classifier


def choose_training_length(recipe: Recipe, classifier: Classifier, splits: Splits) -> int:
    if recipe.model.max_length or recipe.datasets.is_published:
        return classifier.get_length_limit(recipe.model.max_length or DEFAULT_MAX_LENGTH)
    sample = splits.train.iloc[:: len(splits.train) // LENGTH_SAMPLE_SIZE + 1]
    lengths = classifier.tokenize_texts(get_texts(sample)).lengths
    # A batch is padded to its longest text, so a limit above most lengths adds no computation.
    quantile_length = int(np.quantile(lengths, LENGTH_QUANTILE, method="higher"))
    return classifier.get_length_limit(max(DEFAULT_MAX_LENGTH, quantile_length))


def estimate_token_budget(classifier: Classifier, memory_bytes: int, dtype: torch.dtype) -> int:
    """Return the maximum token count of one training pass on a GPU with `memory_bytes`."""
    config = classifier.model.config.get_text_config()
    unit_count = getattr(config, "hidden_size", 1024) * getattr(config, "num_hidden_layers", 24)
    weight_bytes = BYTES_PER_WEIGHT * sum(weight.numel() for weight in classifier.parameters())
    free_bytes = USABLE_MEMORY_SHARE * memory_bytes - weight_bytes
    return max(1, int(free_bytes / (ACTIVATIONS_PER_UNIT * unit_count * dtype.itemsize)))


def choose_accumulation(trainer: L.Trainer, classifier: Classifier, batch_size: int, max_length: int) -> int:
    """Return the number of passes into which a step must be split to fit the devices' memory."""
    device_type = trainer.strategy.root_device.type
    if device_type == "cuda":
        # Every rank must choose the same pass count, so all use the smallest memory size.
        memory_bytes = min(torch.cuda.get_device_properties(index).total_memory for index in trainer.device_ids)
        token_budget = estimate_token_budget(classifier, memory_bytes, get_compute_dtype(trainer.precision))
    elif max_length <= DEFAULT_MAX_LENGTH:
        return 1
    else:
        token_budget = CPU_TOKEN_BUDGET if device_type == "cpu" else DEFAULT_TOKEN_BUDGET
    rows_per_device = math.ceil(batch_size / trainer.world_size)
    return min(rows_per_device, math.ceil(batch_size * max_length / (token_budget * trainer.world_size)))


def build_device_trainer(
    recipe: Recipe, row_count: int, max_length: int, base_trainer: L.Trainer, classifier: Classifier
) -> L.Trainer:
    """Rebuild `base_trainer` with the options that depend on its devices."""
    trainer_options = recipe.get_trainer_options(row_count)
    schedule = recipe.model.schedule
    if schedule != "frozen" and not recipe.model.gradient_checkpointing:
        batches_per_step = choose_accumulation(base_trainer, classifier, recipe.data.batch_size, max_length)
        trainer_options.setdefault("accumulate_grad_batches", batches_per_step)
    is_ddp = base_trainer.world_size > 1 and trainer_options.get("strategy", "ddp") in ("ddp", "auto")
    if schedule == "head-first" and is_ddp:
        trainer_options["strategy"] = "ddp_find_unused_parameters_true"  # the frozen encoder gets no gradient
    return build_trainer(trainer_options, training=True)


def compute_class_weights(splits: Splits, classes: list[str]) -> torch.Tensor:
    """Return inverse class frequencies, scaled so that the mean weight of a training row is one."""
    class_counts = splits.train["label"].value_counts()
    weights = [class_counts.mean() / class_counts[name] if name in class_counts else 0.0 for name in classes]
    return torch.tensor(weights, dtype=torch.float32)
