"""Statistics over several runs: means and standard deviations over seeds, and paired differences between systems."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.errors import InputError
from xnli_tta.evaluation.bootstrap import compute_interval
from xnli_tta.evaluation.estimates import Estimates, evaluate_predictions
from xnli_tta.evaluation.schema import (
    EvaluationResults,
    Gain,
    MetricKey,
    SeedStatistics,
    SystemMethodResults,
    get_method_results,
)
from xnli_tta.evaluation.signature import parse_signature


@dataclass(frozen=True)
class Run:
    directory: Path
    predictions: MethodPredictions
    results: EvaluationResults

    @property
    def signature(self) -> dict[str, str]:
        return parse_signature(self.results["signature"])

    @property
    def system_key(self) -> tuple[tuple[str, str], ...]:
        """Return the signature without seeds. A model from `fit` is identified by its seed-independent `recipe`."""
        settings = self.results["settings"]
        model_id = settings.get("recipe") or self.signature.get("model", "")
        overrides = {"model": model_id, "seed": "", "arithmetic": settings.get("precision", "")}
        return tuple((self.signature | overrides).items())

    def estimate_average(self, seed: int) -> Estimates:
        """Return the average over languages. Runs with the same test rows and `seed` have paired resamples."""
        detected_languages = bool(self.results["settings"].get("detected_languages"))
        return evaluate_predictions(self.predictions, seed, detected_languages).average


@dataclass(frozen=True)
class System:
    """Runs that differ only in their seeds."""

    name: str
    runs: list[Run]
    estimates: list[Estimates]  # each run's average over languages

    @property
    def default_method(self) -> str:
        return self.runs[0].results["default"]

    def summarize_method(self, method: str) -> SystemMethodResults:
        method_results: SystemMethodResults = {
            "accuracy": self._summarize_metric(method, "accuracy"),
            "macro_f1": self._summarize_metric(method, "macro_f1"),
        }
        if method != ORIGINAL and all({method, ORIGINAL} <= set(estimates.values) for estimates in self.estimates):
            seed_gains = [estimates.values[method] - estimates.values[ORIGINAL] for estimates in self.estimates]
            mean_gain = _compute_mean_gain(self.estimates, method, self.estimates, ORIGINAL)
            method_results["over_original"] = {**mean_gain, "sd": _compute_seed_statistics(seed_gains)["sd"]}
        return method_results

    def compare_with(self, baseline: System) -> Gain | None:
        """Return the gain of the default method over that of `baseline`, or None if their test rows differ."""
        if self.runs[0].signature["data"] != baseline.runs[0].signature["data"]:
            return None
        return _compute_mean_gain(self.estimates, self.default_method, baseline.estimates, baseline.default_method)

    def _summarize_metric(self, method: str, metric_key: MetricKey) -> dict[str, SeedStatistics]:
        run_entries = [get_method_results(run.results) for run in self.runs]
        statistics = {}
        for language in run_entries[0]:
            run_values = [entries[language][metric_key] for entries in run_entries]
            if all(method in values for values in run_values):
                statistics[language] = _compute_seed_statistics([values[method] for values in run_values])
        return statistics


def group_runs(runs: Sequence[Run], seed: int) -> list[System]:
    """Group `runs` into systems, in the order of their first runs. `seed` determines the bootstrap resamples."""
    _require_same_metric(runs)
    runs_by_system: dict[tuple[tuple[str, str], ...], list[Run]] = {}
    for run in runs:
        system_runs = runs_by_system.setdefault(run.system_key, [])
        if duplicate_run := next(
            (previous_run for previous_run in system_runs if previous_run.signature == run.signature), None
        ):
            raise InputError(
                f"--run: {duplicate_run.directory} and {run.directory} are the same run, with the same seeds. "
                "List it once."
            )
        system_runs.append(run)
    directories = [system_runs[0].directory for system_runs in runs_by_system.values()]
    names = [directory.name for directory in directories]
    if len(set(names)) < len(names):
        names = [str(directory) for directory in directories]
    return [
        System(name, system_runs, [run.estimate_average(seed) for run in system_runs])
        for name, system_runs in zip(names, runs_by_system.values(), strict=True)
    ]


def _require_same_metric(runs: Sequence[Run]) -> None:
    expected_metric = runs[0].results["metric"]
    for run in runs:
        if run.results["metric"] != expected_metric:
            raise InputError(
                f"--run: {runs[0].directory} reports {expected_metric} and {run.directory} reports "
                f"{run.results['metric']}. Pass --metric to use one metric for all runs."
            )


def _compute_seed_statistics(values: Sequence[float]) -> SeedStatistics:
    return {"mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None}


def _compute_mean_gain(
    seed_estimates: Sequence[Estimates], method: str, baseline_estimates: Sequence[Estimates], baseline_method: str
) -> Gain:
    """Return the difference of two means over seeds, with an interval over the test groups."""
    mean_value = np.mean([estimates.values[method] for estimates in seed_estimates])
    baseline_value = np.mean([estimates.values[baseline_method] for estimates in baseline_estimates])
    interval = None
    if all(estimates.samples for estimates in (*seed_estimates, *baseline_estimates)):
        samples = np.mean([estimates.samples[method] for estimates in seed_estimates], axis=0)
        baseline_samples = np.mean([estimates.samples[baseline_method] for estimates in baseline_estimates], axis=0)
        interval = compute_interval(samples - baseline_samples, seed_estimates[0].effective_group_count, minimum=-1)
    return {"gain": float(mean_value - baseline_value), "interval": interval}
