"""The flags that `tta-test`, `predict` and `Predictor` share, and the flags specific to `tta-test`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from xnli_tta.options import CommaList, Metric, MtOptions, require_at_least, validate_fit_options

MIN_MAX_LENGTH = 8


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """Each field stores the flag with the same name. None selects the aggregator's value, or the default."""

    checkpoint: str | Path | None = None
    checkpoint_labels: CommaList | None = None
    views: CommaList | None = None
    experts: CommaList | None = None
    translator: str | None = None
    translations: CommaList | None = None
    mt: MtOptions = MtOptions()
    max_length: int | None = None
    aggregator: str | Path | None = None
    download_only: bool = False

    def __post_init__(self) -> None:
        require_at_least(MIN_MAX_LENGTH, "--max_length", self.max_length)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The scoring and aggregator fitting options of `tta-test`. Each field stores the flag with the same name."""

    seed: int
    adaptive: bool
    tolerance: float | None
    translation_cost: float
    metric: Metric | None
    class_priors: CommaList | None
    methods: CommaList | None
    int8: bool

    def __post_init__(self) -> None:
        validate_fit_options(self.seed, self.tolerance, self.translation_cost, self.metric)


def select_options[Options: (InferenceOptions, EvaluationOptions)](
    options_type: type[Options], arguments: Mapping[str, Any]
) -> Options:
    """Build an `options_type` from the entries of `arguments` that match its field names."""
    return options_type(**{field.name: arguments[field.name] for field in fields(options_type)})
