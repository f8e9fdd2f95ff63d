"""The inference configuration shared by `tta-test`, `predict` and `Predictor`: models, views and policy.

torch is not imported before `load_ensemble`, so invalid input is rejected early.
"""

import operator
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import pandas as pd

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.names import MEAN_METHOD
from xnli_tta.aggregate.registry import DEFAULT_METHOD_CHOICES
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL
from xnli_tta.aggregate.view_names import parse_view_entry, parse_view_name
from xnli_tta.core.hub import require_weights
from xnli_tta.data.formats.rows import File
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.errors import InputError
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.resolution import (
    apply_saved_defaults,
    choose_class_names,
    find_checkpoints,
    require_same_classes,
)
from xnli_tta.model.checkpoints import Checkpoint, find_newest_checkpoint
from xnli_tta.model.metadata import InputKind
from xnli_tta.options import MtOptions, split_list
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.translation.translator import Translator
from xnli_tta.views.assembly import route_view
from xnli_tta.views.fitted import FittedViews
from xnli_tta.views.gather import add_expert_requests, add_expert_views, gather_views
from xnli_tta.views.names import Expert, ViewRequest, parse_experts, parse_views
from xnli_tta.views.spec import ViewSpec
from xnli_tta.views.translations import find_view_columns
lazy from xnli_tta.inference.ensemble import ModelEnsemble

INPUT_KIND_NAMES = {"pair": "pairs (premise and hypothesis)", "single": "single texts"}


def get_input_kind(text_columns: Sized) -> InputKind:
    return "pair" if len(text_columns) == 2 else "single"


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    checkpoint_argument: str  # the value of --checkpoint, or its default
    checkpoint: Checkpoint
    views: list[str]
    experts: list[Expert]
    expert_checkpoints: dict[str, Checkpoint]  # by view name
    translator: str | None  # None until `choose_translator`, if the default depends on the data
    mt: MtOptions
    max_length: int | None
    method: str | None  # set if --aggregator names a method
    saved_aggregator: SavedAggregator | None  # set if --aggregator names a run

    @classmethod
    def resolve(cls, options: InferenceOptions, user_method_names: Iterable[str] = ()) -> InferenceConfig:
        """Resolve `options`. With `download_only` and no checkpoint, the main model is an empty placeholder."""
        method = None
        if options.aggregator in (*DEFAULT_METHOD_CHOICES, *user_method_names):
            method = str(options.aggregator)
        saved_aggregator = None
        if options.aggregator and not method:
            saved_aggregator = SavedAggregator.load(options.aggregator)
            options = apply_saved_defaults(options, saved_aggregator)
        checkpoint_argument = ""
        if options.checkpoint or not options.download_only:
            checkpoint_argument = str(options.checkpoint or find_newest_checkpoint())
        views = split_list("en" if options.views is None else options.views)
        experts = parse_experts(options.experts)
        parse_views(views)  # reject an invalid view before any download

        checkpoint, *checkpoints = find_checkpoints([checkpoint_argument, *(expert.checkpoint for expert in experts)])
        expert_checkpoints = dict(zip((expert.name for expert in experts), checkpoints, strict=True))
        if checkpoint_argument:
            checkpoint = checkpoint.rename_classes(
                choose_class_names(checkpoint, options.checkpoint_labels, saved_aggregator)
            )
            require_same_classes(checkpoint, checkpoint_argument, expert_checkpoints)
        return cls(
            checkpoint_argument=checkpoint_argument,
            checkpoint=checkpoint,
            views=views,
            experts=experts,
            expert_checkpoints=expert_checkpoints,
            translator=options.translator,
            mt=options.mt,
            max_length=options.max_length,
            method=method,
            saved_aggregator=saved_aggregator,
        )

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, *self.expert_checkpoints.values()]

    @property
    def provenance(self) -> TrainingProvenance:
        """Return the provenance of every row that a model or the aggregator was trained on."""
        aggregator_provenance = self.saved_aggregator.provenance if self.saved_aggregator else TrainingProvenance()
        return reduce(operator.or_, (checkpoint.provenance for checkpoint in self.checkpoints), aggregator_provenance)

    @cached_property
    def source_views(self) -> list[ViewRequest]:
        """Return the views whose texts are required: those of --views, and those that an expert scores."""
        return add_expert_requests(self.experts, parse_views(self.views))

    @property
    def view_names(self) -> list[str]:
        """Return the names of the views that --views and --experts add to the original."""
        return [view.name for view in parse_views(self.views)] + [expert.name for expert in self.experts]

    @property
    def fitted_views(self) -> FittedViews | None:
        """Return the text views that the saved aggregator requires. An expert requires the view of its language."""
        if not self.saved_aggregator:
            return None
        settings = self.saved_aggregator.settings
        view_names = self.saved_aggregator.aggregator.views
        source_names = [parse_view_name(name).base if name in settings["experts"] else name for name in view_names]
        return FittedViews(list(dict.fromkeys(source_names)), settings.get("view_sources") or {})

    def choose_translator(self, examples: pd.DataFrame | None = None, files: Sized = ()) -> InferenceConfig:
        """Default --translator to none if `files` or columns of `examples` provide views, otherwise to marian."""
        if self.translator:
            return self
        has_translations = len(files) or (examples is not None and self.has_view_columns(examples))
        return replace(self, translator="none" if has_translations else "marian")

    def has_view_columns(self, examples: pd.DataFrame) -> bool:
        """Return True if `examples` has columns such as `text_en` for any of `source_views`."""
        column_languages = {language for language, _ in find_view_columns(examples)}
        return any(view.name in column_languages for view in self.source_views)

    @cached_property
    def translator_instance(self) -> Translator | None:
        """Return the translator that all views share, so that a translation model is loaded once."""
        if self.translator is None or self.translator == "none":
            return None
        max_tokens = min(self.checkpoint.position_count, self.max_length or self.checkpoint.position_count)
        return Translator(self.translator, self.mt, max_tokens)

    def create_views(
        self,
        examples: pd.DataFrame,
        files: Sequence[File | str] = (),
        human_english: pd.DataFrame | None = None,
        allow_missing: bool = True,
    ) -> dict[str, ViewSpec]:
        """Return the views of `examples`. Call this on the result of `choose_translator`."""
        views = gather_views(
            examples,
            self.views,
            files,
            self.translator_instance,
            human_english,
            self.experts,
            allow_missing=allow_missing,
            fitted_views=self.fitted_views,
        )
        self.require_fitted_views(views)
        return views

    def warn_about_changed_functions(self) -> None:
        """Warn if a view's function was edited after the aggregator was fitted. `create_views` also checks this."""
        if fitted_views := self.fitted_views:
            for request in parse_views(self.views):
                fitted_views.warn_about_changed_function(request)

    def create_language_views(self, language: str) -> dict[str, ViewSpec]:
        """Return the views for examples in `language` that have no provided translations."""
        translator = self.translator_instance
        sources = {
            view.name: route_view(view, [language], translator, allow_missing=True) for view in self.source_views
        }
        return add_expert_views(sources, parse_views(self.views), self.experts, [language])

    def create_policy(self, view_names: Sequence[str], adaptive: bool) -> ViewSelectionPolicy:
        """Return the saved aggregator's policy if set, otherwise the mean of the original and `view_names`."""
        self.require_saved_aggregator(adaptive)
        self.require_fitted_views(view_names)
        if self.saved_aggregator:
            return ViewSelectionPolicy(self.saved_aggregator.aggregator, adaptive)
        return ViewSelectionPolicy(Aggregator.create_mean((ORIGINAL, *view_names)), adaptive=False)

    def load_ensemble(self) -> ModelEnsemble:
        ensemble = ModelEnsemble.load(self.checkpoint, self.expert_checkpoints, self.max_length)
        if self.saved_aggregator:
            _require_fitted_models(ensemble, self.saved_aggregator)
        return ensemble

    def require_saved_aggregator(self, adaptive: bool) -> None:
        """Raise InputError if the method or `adaptive` requires fitting and no saved aggregator is set."""
        if not self.saved_aggregator and (adaptive or self.method not in (None, MEAN_METHOD)):
            flag = "--adaptive" if adaptive else f"--aggregator {self.method}"
            raise InputError(
                f"{flag} requires labels for fitting. Run tta-test, and pass its output directory as --aggregator."
            )

    def require_fitted_views(self, views: Iterable[str]) -> None:
        """Raise InputError unless `views` match the saved aggregator's, which ignores views without a weight."""
        fitted_views = self.fitted_views
        if not self.saved_aggregator or not fitted_views:
            return
        view_names = list(views)
        weighted_names = self.saved_aggregator.aggregator.views
        listed_names = [parse_view_entry(entry).name for entry in [*self.saved_aggregator.settings["views"], ORACLE]]
        for name in view_names:
            view_name = parse_view_name(name)
            is_listed = not view_name.qualifier and view_name.family in listed_names
            if name not in weighted_names and not is_listed:
                raise InputError(
                    f"The aggregator was fitted for {', '.join(weighted_names)}, not {name}. Remove that view from "
                    "--views, --experts or --translations, or run tta-test with it to fit another aggregator."
                )
        for name in fitted_views.names:
            if parse_view_name(name).qualifier and name not in view_names:
                raise InputError(
                    f"The aggregator needs the view {name}, from {fitted_views.describe_sources(name)}. Pass that "
                    "file to the predict command with --translations, or run tta-test with a --translator instead."
                )

    def require_input_kind(self, text_columns: Sized) -> None:
        """Raise if the examples are single texts and a model or the aggregator was fitted on pairs, or the reverse."""
        actual_kind = get_input_kind(text_columns)
        recorded_kinds = {f"The checkpoint {self.checkpoint_argument} was trained": self.checkpoint.input_kind}
        for expert in self.expert_checkpoints.values():
            recorded_kinds[f"The expert {expert.location} was trained"] = expert.input_kind
        if self.saved_aggregator:
            recorded_kinds["The aggregator was fitted"] = self.saved_aggregator.settings.get("input_kind")
        for subject, expected_kind in recorded_kinds.items():
            if expected_kind and expected_kind != actual_kind:
                column_mapping = "premise=A,hypothesis=B" if expected_kind == "pair" else "text=A"
                raise InputError(
                    f"{subject} on {INPUT_KIND_NAMES[expected_kind]}, "
                    f"but the input has {INPUT_KIND_NAMES[actual_kind]}. "
                    f"Set the input columns, as in --data.columns {column_mapping}, or use a model for this input kind."
                )

    def require_files(self, plan: TranslationPlan | None, download: bool = False) -> None:
        """Report all missing models in one error before inference, or fetch them if `download` is True."""
        model_names = [checkpoint.location for checkpoint in self.checkpoints if checkpoint.is_on_hub]
        if plan:
            model_names += plan.list_hub_models(download)
        require_weights(model_names, plan.list_errors() if plan else (), download)


def _require_fitted_models(ensemble: ModelEnsemble, saved_aggregator: SavedAggregator) -> None:
    settings = saved_aggregator.settings
    has_same_model = ensemble.weights == settings["weights"] and ensemble.classes == saved_aggregator.labels
    has_same_experts = ensemble.expert_weights.items() <= settings["expert_weights"].items()
    if not (has_same_model and has_same_experts):
        fitted_models = ", ".join([settings["checkpoint"], *settings["experts"].values()])
        raise InputError(
            f"The aggregator was fitted for another model: the weights and classes of {fitted_models} at that time. "
            "Run tta-test with this --checkpoint to refit it, or omit --aggregator to use the mean of the views."
        )
