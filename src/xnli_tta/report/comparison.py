"""The report on several runs: systems and methods by language, with the standard deviation over seeds."""

from collections.abc import Sequence
from pathlib import Path

from xnli_tta.core.storage import write_json
from xnli_tta.evaluation.comparison import Run, System, group_runs
from xnli_tta.evaluation.schema import METRIC_KEYS, ComparisonResults, Gain, SeedGain, SeedStatistics, SystemResults
from xnli_tta.report.summary import format_difference
from xnli_tta.report.table import (
    METRIC_TITLES,
    align_columns,
    format_bullets,
    format_interval,
    format_percent,
    format_signed_percent,
    get_method_titles,
    write_tables,
)

NAME_COLUMN_COUNT = 2  # the system and the method


def compare_runs(runs: Sequence[Run], seed: int) -> ComparisonResults:
    systems = group_runs(runs, seed)
    baseline = systems[0]
    entries = [_describe_system(baseline)]
    notes = []
    for system in systems[1:]:
        entry = _describe_system(system)
        if gain := system.compare_with(baseline):
            entry["over_first_system"] = gain
        entries.append(entry)
        notes.append(_describe_system_gain(system, baseline, gain))
    notes.append("± is the standard deviation over seeds. Intervals are paired over test groups, for the seeds' mean.")
    return {"metric": runs[0].results["metric"], "systems": entries, "notes": notes}


def format_comparison(comparison: ComparisonResults) -> str:
    title = f"{METRIC_TITLES[comparison['metric']]}, %"
    table_lines = align_columns(build_comparison_rows(comparison), NAME_COLUMN_COUNT)
    return "\n".join([title, *table_lines, "", *format_bullets(comparison["notes"])])


def write_comparison(output_directory: Path, comparison: ComparisonResults) -> None:
    write_tables(output_directory, build_comparison_rows(comparison), NAME_COLUMN_COUNT)
    write_json(output_directory / "results.json", comparison)


def build_comparison_rows(comparison: ComparisonResults) -> list[list[str]]:
    metric_key = METRIC_KEYS[comparison["metric"]]
    languages: set[str] = set()
    for system in comparison["systems"]:
        for method_results in system["methods"].values():
            languages.update(method_results[metric_key])
    columns = [*sorted(languages - {"average"}), "average"]
    table = [["system", "method", "seeds", *columns, "gain", "95% interval"]]
    for system in comparison["systems"]:
        for title, method_results in system["methods"].items():
            metric_cells = [_format_metric_cell(method_results[metric_key].get(column)) for column in columns]
            gain_cells = _format_gain_cells(method_results.get("over_original"))
            table.append([system["name"], title, str(len(system["runs"])), *metric_cells, *gain_cells])
    return table


def _describe_system(system: System) -> SystemResults:
    titles = get_method_titles(system.runs[0].results)
    return {
        "name": system.name,
        "runs": {str(run.directory): run.results["signature"] for run in system.runs},
        "methods": {title: system.summarize_method(method) for method, title in titles.items()},
    }


def _describe_system_gain(system: System, baseline: System, gain: Gain | None) -> str:
    if gain is None:
        return f"{system.name} has different test rows from {baseline.name}, so the two systems are not compared."
    difference = format_difference(gain["gain"], gain["interval"], f"{baseline.default_method} of {baseline.name}")
    return f"{system.default_method} of {system.name} is {difference}."


def _format_metric_cell(statistics: SeedStatistics | None) -> str:
    if statistics is None:
        return "-"
    return _append_deviation(format_percent(statistics["mean"]), statistics["sd"])


def _format_gain_cells(seed_gain: SeedGain | None) -> list[str]:
    if seed_gain is None:
        return ["", ""]
    return [
        _append_deviation(format_signed_percent(seed_gain["gain"]), seed_gain["sd"]),
        format_interval(seed_gain["interval"]),
    ]


def _append_deviation(text: str, standard_deviation: float | None) -> str:
    return text if standard_deviation is None else f"{text} ± {format_percent(standard_deviation)}"
