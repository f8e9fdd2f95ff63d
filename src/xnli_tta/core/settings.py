"""A run's scoring settings. The keys are stored in scores.parquet, results.json and aggregator.json."""

from typing import Literal, TypedDict

from xnli_tta.options import Metric


class TranslatorSettings(TypedDict):
    name: str
    beams: int
    routes: dict[str, str] | None


class RunSettings(TypedDict, total=False):
    """Every key is optional: `ViewData.scores()` records only `int8_scores`, and older runs omit the newer keys."""

    # The models and the views
    checkpoint: str
    weights: str  # the main model's fingerprint
    recipe: str | None
    labels: str  # the class names, joined by commas
    precision: str
    max_length: int | None
    views: list[str]
    experts: dict[str, str]  # checkpoint locations, by view name
    expert_weights: dict[str, str]  # fingerprints, by view name
    translator: TranslatorSettings
    checkpoint_labels: list[str]

    # The checkpoint's `TrainingMetadata`
    class_shares: dict[str, float] | None
    class_weights: bool
    selection_metric: Metric | None
    input_kind: Literal["pair", "single"] | None

    # The data
    test: str
    validation: str | None
    files: list[str]  # fingerprints of the --translations files
    limit: int | None
    detected_languages: bool

    # The aggregator
    method: str | None
    methods: dict[str, str]  # the `module:Class` of each user method, by name
    fitted_on: str | None  # a fingerprint of the validation data, or of the given aggregator
    given_aggregator: bool
    adaptive: bool
    translation_cost: float
    seed: int
    tolerance: float
    metric: Metric | None
    class_priors: list[str] | None

    # The scores
    int8: bool
    int8_scores: int
    view_sources: dict[str, dict[str, list[str]]]  # by view name; stored in aggregator.json only
