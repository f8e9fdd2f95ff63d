"""Option dataclasses. Each field is a flag, a YAML key and a line of --help."""

import codecs
from dataclasses import dataclass
from typing import Literal, get_args

from xnli_tta.errors import InputError

CommaList = str | list[str]
Schedule = Literal["full", "head-first", "frozen"]
Metric = Literal["accuracy", "f1"]
MAX_BEAMS = 16
DEFAULT_TOLERANCE = 0.3
TRANSLATION_COST = 2.0  # the approximate CPU time of a Marian translation, in mBERT passes


def split_list(value: CommaList | list[float] | None) -> list[str]:
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [text for item in items if (text := str(item).strip())]


def require_at_least(minimum: float, flag: str, value: float | None) -> None:
    if value is not None and not value >= minimum:
        raise InputError(f"{flag} must be at least {minimum}, not {value}.")


def require_fraction(flag: str, value: float | None) -> None:
    if value is not None and not 0 <= value < 1:
        raise InputError(f"{flag} must be at least 0 and under 1, not {value}.")


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")


def validate_fit_options(
    seed: int, tolerance: float | None, translation_cost: float | None, metric: str | None = None
) -> None:
    require_seed(seed)
    if metric not in (None, *get_args(Metric)):
        raise InputError(f"--metric must be accuracy or f1, not {metric}.")
    for flag, value in {"--tolerance": tolerance, "--translation_cost": translation_cost}.items():
        if value is not None and not 0 <= value <= 1000:
            raise InputError(f"{flag} must be from 0 to 1,000, not {value}.")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Options for reading examples.

    Args:
        languages: Languages to keep, such as sw,ur.
        language: The language of a file that has no language column. By default it is detected from each row's text,
            except that fit assumes English.
        limit: Keep the first N rows of each language.
        labels: Names for a file's integer labels 0, 1, 2, such as entailment,neutral,contradiction.
        columns: Maps roles to non-default column names, such as premise=question,label=answer.
        encoding: The encoding of the example files, if it is not UTF-8, such as cp1252 or utf-16.
        archives: The URL or directory of XNLI-1.0.zip and XNLI-MT-1.0.zip, or a directory with their contents.
    """

    languages: CommaList | None = None
    language: str | None = None
    limit: int | None = None
    labels: CommaList | None = None
    columns: CommaList | None = None
    encoding: str | None = None
    archives: str = "https://dl.fbaipublicfiles.com/XNLI/"

    def __post_init__(self) -> None:
        require_at_least(1, "--data.limit", self.limit)
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError as error:
            raise InputError(
                f"--encoding: unknown text encoding {self.encoding}. Use a name such as cp1252 or utf-16."
            ) from error

    @property
    def has_multiple_sources(self) -> bool:
        return sum(len(split_list(getattr(self, name, None))) for name in ("train", "validation", "test", "match")) > 1


@dataclass(frozen=True, kw_only=True)
class FitData(DataOptions):
    """Options for the training and validation data.

    Args:
        train: One or more files, or names with an optional split: mnli, snli, xnli:train, any hub data set.
        validation: The data for model selection and early stopping. By default, the first training set's
            validation split, or a held-out subset of its rows.
        held_out: The fraction of the first training set to hold out. By default 0.1, up to 2,000 rows.
        weights: Each training set's weight, such as 1,3. The first set is used once, and the rest are resampled.
        match: Sample the training rows to match the language distribution of these examples.
        class_weights: Weight each class in the loss by its inverse frequency.
        batch_size: Examples per optimiser step, over all devices and accumulated batches.
    """

    train: CommaList = "mnli"
    validation: str | None = None
    held_out: float | None = None
    weights: str | list[float] | None = None
    match: str | None = None
    class_weights: bool = False
    batch_size: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "--data.batch_size", self.batch_size)
        require_fraction("--data.held_out", self.held_out)
        if self.held_out == 0:
            raise InputError("--data.held_out must be above 0, not 0. Omit it for the default.")
        if self.held_out is not None and self.validation:
            raise InputError(
                f"--data.held_out {self.held_out} and --data.validation {self.validation} conflict. Pass only one."
            )
        if self.weights and self.match:
            raise InputError(
                f"--data.weights {self.weights} and --data.match {self.match} both set the mixture. Pass only one."
            )
        try:
            weights = [float(weight) for weight in split_list(self.weights)]
        except ValueError:
            weights = [0]
        if not all(0 < weight <= 1000 * weights[0] for weight in weights):
            raise InputError(f"--data.weights must be above 0 and at most 1,000 times the first, not {self.weights}.")


@dataclass(frozen=True, kw_only=True)
class AuditData(DataOptions):
    """Options for the data sets that `audit` compares.

    Args:
        train: One or more files, or names with an optional split.
        test: One or more files, or names with an optional split.
    """

    train: CommaList | None = None
    test: CommaList | None = None


@dataclass(frozen=True, kw_only=True)
class TtaData(DataOptions):
    """Options for the test and validation data.

    Args:
        test: A file, or a name with an optional split. By default, the official XNLI test and validation splits.
        validation: The rows to fit the aggregator on. By default it is cross-fitted on the test rows.
    """

    test: str | None = None
    validation: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The encoder to fine-tune.

    Args:
        name: A hub name, a Hugging Face directory, a fit output directory or a .ckpt.
        max_length: Training examples are truncated to this many tokens. By default 128, or on custom data the
            99th percentile of the lengths.
        head: cls is the architecture's built-in head, on the first token. The other heads pool all tokens.
        batch_norm: Normalise the features that the mean, bilstm or cnn head pools.
        schedule: Train all weights, the head first and then all weights, or only the head.
        token_types: Pass token type ids, which mark the two texts of a pair, if the encoder supports them.
        gradient_checkpointing: Recompute activations in the backward pass instead of storing them.
        dropout: Replaces every dropout rate of the model.
        freeze_embeddings: Do not train the word embeddings, which saves time and memory.
    """

    name: str = "google-bert/bert-base-multilingual-cased"
    max_length: int | None = None
    head: Literal["cls", "mean", "bilstm", "cnn"] = "cls"
    batch_norm: bool = False
    schedule: Schedule = "full"
    token_types: bool = True
    gradient_checkpointing: bool = False
    dropout: float | None = None
    freeze_embeddings: bool = False

    def __post_init__(self) -> None:
        require_at_least(8, "--model.max_length", self.max_length)
        require_fraction("--model.dropout", self.dropout)
        if self.batch_norm and self.head == "cls":
            raise InputError("--model.batch_norm needs --model.head mean, bilstm or cnn, not cls.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """AdamW, with a linear warm-up and a linear decay to zero.

    Args:
        lr: The peak learning rate.
        weight_decay: Applies to weight matrices, not to embeddings, biases or norms.
        warmup: The fraction of all steps in the warm-up.
        patience: Stop after this many validations without improvement.
        metric: Selects the best model. By default accuracy on mnli, snli and xnli, and macro F1 on custom data.
        head_lr: The peak learning rate while the encoder is frozen. By default 5e-3 for the mean head, else 1e-3.
        head_epochs: The number of epochs with a frozen encoder under --model.schedule head-first.
    """

    lr: float = 5e-5
    weight_decay: float = 0.01
    warmup: float = 0.06
    patience: int = 3
    metric: Metric | None = None
    head_lr: float | None = None
    head_epochs: int = 1

    def __post_init__(self) -> None:
        require_at_least(0, "--optimizer.lr", self.lr)
        require_at_least(0, "--optimizer.weight_decay", self.weight_decay)
        require_fraction("--optimizer.warmup", self.warmup)
        require_at_least(1, "--optimizer.patience", self.patience)
        require_at_least(0, "--optimizer.head_lr", self.head_lr)
        require_at_least(1, "--optimizer.head_epochs", self.head_epochs)


@dataclass(frozen=True, kw_only=True)
class AugmentOptions:
    """Translated training data.

    Args:
        into: Translate every training row into this language.
        round_trips: Translate every training row to a random language and back, this many times.
        pivots: The languages that round trips choose from. By default, those of XNLI's 15 that have a route.
        mode: Add the translations to the rows, or replace the rows with them.
    """

    into: str | None = None
    round_trips: int = 0
    pivots: CommaList | None = None
    mode: Literal["add", "replace"] = "add"

    def __post_init__(self) -> None:
        if not 0 <= self.round_trips <= 10:
            raise InputError(f"--augment.round_trips must be from 0 to 10, not {self.round_trips}.")
        if (self.into and self.round_trips) or (self.pivots and not self.round_trips):
            raise InputError("Pass either --augment.into, or --augment.round_trips with any --augment.pivots.")

    @property
    def is_enabled(self) -> bool:
        return bool(self.into or self.round_trips)


@dataclass(frozen=True, kw_only=True)
class MtOptions:
    """Machine translation.

    Args:
        routes: Replaces the route of a pair, as in --mt.routes.en-de MODEL. A route is a hub name, a directory,
            module:function, or a pivot such as "via en".
        beams: The width of the beam search.
        memory_gb: The memory limit of all loaded translation models, in GB.
    """

    routes: dict[str, str] | None = None
    beams: int = 4
    memory_gb: float = 4.0

    def __post_init__(self) -> None:
        if not 1 <= self.beams <= MAX_BEAMS:
            raise InputError(f"--mt.beams must be from 1 to {MAX_BEAMS}, not {self.beams}.")
        require_at_least(0, "--mt.memory_gb", self.memory_gb)


@dataclass(frozen=True, kw_only=True)
class WandbOptions:
    """Weights & Biases. Its environment variables, such as WANDB_MODE and WANDB_ENTITY, also apply.

    Args:
        project: By default WANDB_PROJECT, or xnli-tta.
        name: The run's name. By default, the name of the output directory.
        group: Groups runs on the project's page. By default, a job's folds or its restarts.
    """

    project: str | None = None
    name: str | None = None
    group: str | None = None


@dataclass(frozen=True, kw_only=True)
class TtaWandb(WandbOptions):
    """Weights & Biases. Its environment variables, such as WANDB_MODE and WANDB_ENTITY, also apply.

    Args:
        examples: Log this many test examples, with their texts, as a table. Otherwise no text is logged.
    """

    examples: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.examples <= 10_000:  # W&B would truncate a longer table
            raise InputError(f"--wandb.examples must be from 0 to 10,000, not {self.examples}.")
