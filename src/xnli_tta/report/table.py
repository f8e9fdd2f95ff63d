"""The results table, for the terminal and as CSV, Markdown and LaTeX."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xnli_tta.aggregate.priors import MAX_LISTED_CLASSES, format_class_list
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL
from xnli_tta.core.storage import write_atomically, write_text
from xnli_tta.data.formats.writing import write_rows
from xnli_tta.evaluation.schema import METRIC_KEYS, EvaluationResults, Interval, get_method_results
from xnli_tta.options import Metric

Table = Sequence[Sequence[str]]  # a header, then rows

LINE_WIDTH = 100
MAX_CLASS_NAME_LENGTH = 50
METRIC_NAMES: dict[Metric, str] = {"accuracy": "accuracy", "f1": "macro F1"}
METRIC_TITLES: dict[Metric, str] = {"accuracy": "Accuracy", "f1": "Macro F1"}
THOUSANDS_SEPARATOR_PATTERN = re.compile(r"(?<=\d),(?=\d{3}\b)")
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\|*_`<>&]|\[(?!en\])")
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


class MetricRow(NamedTuple):
    language: str  # or "average"
    row_count: int
    values: list[float | None]  # fractions, in the order of results["methods"]


def get_method_titles(results: EvaluationResults) -> dict[str, str]:
    """Return each method's column title: its name, plus an oracle suffix for an unmarked oracle method."""
    unmarked_oracles = [method for method in results["oracle"] if ORACLE not in method]
    return {method: f"{method} ({ORACLE})" if method in unmarked_oracles else method for method in results["methods"]}


def build_header(results: EvaluationResults) -> list[str]:
    return ["language", "rows", *get_method_titles(results).values()]


def build_metric_rows(results: EvaluationResults, metric: Metric) -> list[MetricRow]:
    """Return one row per language, followed by the average."""
    row_counts = {language: entry["rows"] for language, entry in results["languages"].items()}
    row_counts["average"] = sum(row_counts[language] for language in results["average"]["languages"])
    rows = []
    for language, entry in get_method_results(results).items():
        metric_values = entry[METRIC_KEYS[metric]]
        rows.append(
            MetricRow(language, row_counts[language], [metric_values.get(method) for method in results["methods"]])
        )
    return rows


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def format_signed_percent(value: float) -> str:
    return f"{round(100 * value, 1):+z.1f}"


def format_interval(interval: Interval | None) -> str:
    return " to ".join(map(format_signed_percent, interval)) if interval else ""


def build_text_rows(results: EvaluationResults) -> list[list[str]]:
    table = [build_header(results)]
    for row in build_metric_rows(results, results["metric"]):
        table.append([row.language, f"{row.row_count:,}", *map(format_percent, row.values)])
    average = results["average"]
    metric_values = average[METRIC_KEYS[results["metric"]]]
    footer: dict[str, dict[str, str]] = {}  # cells, by row title and method
    if ORIGINAL in metric_values:
        footer["gain"] = {
            method: format_signed_percent(value - metric_values[ORIGINAL])
            for method, value in metric_values.items()
            if method != ORIGINAL
        }
    if intervals := average["gain_interval"]:
        footer["95% interval"] = {method: format_interval(interval) for method, interval in intervals.items()}
    if results["metric"] != "accuracy":
        footer["accuracy"] = {method: format_percent(average["accuracy"].get(method)) for method in results["methods"]}
    footer["cost"] = {method: f"{cost:.1f}" for method, cost in average["cost"].items()}
    for title, cells in footer.items():
        table.append([title, "", *(cells.get(method, "") for method in results["methods"])])
    return table


def align_columns(table: Table, text_column_count: int = 1) -> list[str]:
    """Return one line per row. The first `text_column_count` columns are left-aligned."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [
            cell.ljust(widths[index]) if index < text_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return lines


def format_bullets(notes: Sequence[str]) -> list[str]:
    return [textwrap.fill(note, LINE_WIDTH, initial_indent="- ", subsequent_indent="  ") for note in notes]


def format_table(results: EvaluationResults) -> str:
    """Return the table, the summary, the notes and the signature, as text for a terminal."""
    title = f"{METRIC_TITLES[results['metric']]}, %"
    table_lines = align_columns(build_text_rows(results))
    summary_lines = [textwrap.fill(line, LINE_WIDTH) for line in [*results["summary"], _format_recall(results)]]
    note_lines = format_bullets(results["notes"])
    return "\n".join([title, *table_lines, "", *summary_lines, "", *note_lines, "", results["signature"]])


def write_tables(output_directory: Path, table: Table, text_column_count: int = 1) -> None:
    """Write table.csv, table.md and table.tex. The first `text_column_count` columns are left-aligned."""
    header, *rows = table
    csv_rows = []
    for row in rows:
        numbers = [THOUSANDS_SEPARATOR_PATTERN.sub("", cell) for cell in row[text_column_count:]]
        csv_rows.append([*row[:text_column_count], *numbers])
    with write_atomically(output_directory / "table.csv") as staged_path:
        write_rows(staged_path, ".csv", header, csv_rows)
    write_text(output_directory / "table.md", _format_markdown(table, text_column_count))
    write_text(output_directory / "table.tex", _format_latex(table, text_column_count))


def _format_recall(results: EvaluationResults) -> str:
    recalls = list(results["average"]["recall"].items())
    title = f"Recall of {results['default']}"
    if len(recalls) > MAX_LISTED_CLASSES:
        recalls.sort(key=lambda item: item[1])
        title += ", lowest first"
    descriptions = [f"{name[:MAX_CLASS_NAME_LENGTH]} {format_percent(recall)}" for name, recall in recalls]
    return f"{title}: {format_class_list(descriptions)}."


def _format_markdown(table: Table, text_column_count: int) -> str:
    header, *rows = ([MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", cell) for cell in row] for row in table)
    alignments = ["---" if index < text_column_count else "---:" for index in range(len(header))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *rows])


def _format_latex(table: Table, text_column_count: int) -> str:
    escape_table = str.maketrans(LATEX_ESCAPES)
    header_line, *row_lines = (" & ".join(cell.translate(escape_table) for cell in row) + r" \\" for row in table)
    alignments = "".join("l" if index < text_column_count else "r" for index in range(len(table[0])))
    lines = [
        r"% needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header_line,
        r"\midrule",
        *row_lines,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "".join(f"{line}\n" for line in lines)
