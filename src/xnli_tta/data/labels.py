"""Class names: normalizing a file's labels, and matching them to a checkpoint's."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd

from xnli_tta.data.label_formats import MULTI_LABEL_MESSAGE, find_joined_tags, parse_label_list, require_not_scores
from xnli_tta.data.mapping import map_distinct
from xnli_tta.data.messages import MAX_LISTED_VALUES, RowError, format_values
from xnli_tta.data.text import normalize_keyword
from xnli_tta.errors import InputError

log = logging.getLogger(__name__)

NLI_CLASSES = ("entailment", "neutral", "contradiction")
NO_CONSENSUS_LABEL = "-"
SIGN_CLASS_PATTERN = re.compile(r"[+±]|[+-][/+-]+")  # if a label matches, "-" is also a class
MAX_CLASSES = 5000
INTEGER = re.compile(r"(-?[0-9]{1,18})(?:[.,]0+)?(?:[eE]\+?0+)?")  # including spreadsheet forms: 1.0, 1E+00
AMBIGUOUS_THOUSANDS_PATTERN = re.compile(r"-?[1-9][0-9]{0,2}[.,]000")  # 1,000 may be 1 or 1000


def normalize_integers(cells: pd.Series) -> pd.Series:
    return cells.str.replace(f"^{INTEGER.pattern}$", r"\1", regex=True)


def get_class_key(name: str) -> str:
    """Return the normalized `name`. Labels with equal keys are the same class."""
    key = normalize_keyword(name).casefold()
    return "contradiction" if key == "contradictory" else key  # XNLI-MT's training files


def require_distinct_classes(names: Sequence[str], flag: str) -> None:
    if len({get_class_key(name) for name in names}) != len(names):
        raise InputError(f"{flag} names a class twice: {format_values(names)}. List each class once.")


def parse_labels(labels: pd.Series, names: Sequence[str], location: str, classes: Sequence[str] = ()) -> pd.Series:
    """Return the class name of each label, or a missing value for an unlabelled row.

    `names` are the classes of the integers 0, 1, 2. If they are empty or numeric, an integer is its own name.
    A label that is in `names` or in a model's `classes` is a class, regardless of its format.
    """
    require_distinct_classes(names, "--data.labels")
    declared_keys = {get_class_key(name) for name in (*names, *classes)}
    distinct_cells = labels.drop_duplicates()
    rows_by_cell = dict(zip(distinct_cells.tolist(), distinct_cells.index.tolist(), strict=True))
    values_by_cell = {cell: _unwrap_label(cell, declared_keys, location, row) for cell, row in rows_by_cell.items()}
    first_rows_by_value: dict[str, int] = {}
    for cell, value in values_by_cell.items():
        if value:
            first_rows_by_value.setdefault(value, rows_by_cell[cell])
    is_dash_class = NO_CONSENSUS_LABEL in declared_keys or any(map(SIGN_CLASS_PATTERN.fullmatch, first_rows_by_value))
    if not is_dash_class:
        first_rows_by_value.pop(NO_CONSENSUS_LABEL, None)

    names_by_value = _resolve_class_names(first_rows_by_value, names, declared_keys, location)
    class_names = [name for name in dict.fromkeys(names_by_value.values()) if name]
    undeclared_names = {name for name in class_names if get_class_key(name) not in declared_keys}
    if undeclared_names:
        require_not_scores(class_names, location)
        _require_single_tags(class_names, undeclared_names, location)
    names_by_cell = {cell: names_by_value.get(value) for cell, value in values_by_cell.items()}
    _log_merged_labels(labels, names_by_cell, location)
    is_nli = "entailment" in class_names or "contradiction" in class_names
    if NO_CONSENSUS_LABEL in values_by_cell and not is_dash_class and not is_nli:
        log.warning(
            "%s: %s rows have the label '-', which is read as no label. If it is a class, list every class in "
            "--data.labels.",
            location,
            f"{(labels == NO_CONSENSUS_LABEL).sum():,}",
        )
    return map_distinct(labels, names_by_cell.get)


def _resolve_class_names(
    first_rows_by_value: Mapping[str, int], names: Sequence[str], declared_keys: Collection[str], location: str
) -> dict[str, str | None]:
    """Return the class name of each distinct label value, or None for a -1 that means unlabelled."""
    values = list(first_rows_by_value)
    integers = _parse_integers(values)
    has_only_integers = len(integers) == len(values)
    has_index_names = not all(re.fullmatch(r"-?[0-9.]+", name) for name in names)
    is_minus_one_class = not has_index_names and (has_only_integers or "-1" in declared_keys or _are_numbers(values))
    spellings = {get_class_key(name): name for name in (*NLI_CLASSES, *names)}
    name_keys = set(map(get_class_key, names))
    names_by_value: dict[str, str | None] = {}
    for value, row_number in first_rows_by_value.items():
        integer_value = integers.get(value)
        if integer_value is None or (not has_only_integers and get_class_key(value) in name_keys):
            names_by_value[value] = spellings.setdefault(get_class_key(value), value)
        elif integer_value == -1 and not is_minus_one_class:
            names_by_value[value] = None
        elif not has_index_names:
            names_by_value[value] = value if re.fullmatch("0[0-9]+", value) else str(integer_value)
        elif 0 <= integer_value < len(names):
            names_by_value[value] = names[integer_value]
        else:
            reason = f"unknown label {value}; --data.labels names 0 to {len(names) - 1}. List a name for every integer."
            raise RowError(location, row_number, reason)
    return names_by_value


def _are_numbers(values: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9.,]+", value) for value in values)


def _unwrap_label(cell: str, declared_keys: Collection[str], location: str, row_number: int) -> str:
    """Return the item of a single-item list, "" for an empty list, and any other cell unchanged."""
    items = parse_label_list(cell)
    if items is None or get_class_key(cell) in declared_keys:
        return cell
    if len(items) > 1:
        raise RowError(location, row_number, f"the label {cell[:60]} is a list of several. {MULTI_LABEL_MESSAGE}")
    return "".join(items)


def _parse_integers(values: Sequence[str]) -> dict[str, int]:
    """Return the values that are integers. `1,000` is 1 only if the column's other values have three decimals."""
    matches = {value: match for value in values if (match := INTEGER.fullmatch(normalize_keyword(value)))}
    ambiguous_values = [value for value in matches if AMBIGUOUS_THOUSANDS_PATTERN.fullmatch(normalize_keyword(value))]
    has_three_decimals = any(re.fullmatch("0[.,]000", value) for value in matches)
    all_have_decimal_points = len(ambiguous_values) == len(values) and all("." in value for value in ambiguous_values)
    if has_three_decimals or all_have_decimal_points:
        ambiguous_values = []
    return {value: int(match[1]) for value, match in matches.items() if value not in ambiguous_values}


def _require_single_tags(class_names: Sequence[str], undeclared_names: Collection[str], location: str) -> None:
    joined_label = find_joined_tags(class_names)
    if joined_label is None:
        return
    label, tags = joined_label
    if label in undeclared_names:
        raise InputError(
            f"{location}: the label {label[:60]!r} joins several labels: {format_values(tags)}. "
            f"{MULTI_LABEL_MESSAGE} If each combination is a class, list them all in --data.labels."
        )


def _log_merged_labels(labels: pd.Series, names_by_label: Mapping[str, str | None], location: str) -> None:
    """Log each class that has several spellings, with the row count of each."""
    labels_by_name = defaultdict(list)
    for label, name in names_by_label.items():
        if name is not None:
            labels_by_name[name].append(label)
    spellings_by_name = {name: spellings for name, spellings in labels_by_name.items() if len(spellings) > 1}
    if not spellings_by_name:
        return
    row_counts = labels.value_counts()
    descriptions = [
        " and ".join(f"{label[:40]!r} ({row_counts[label]:,} rows)" for label in spellings[:MAX_LISTED_VALUES])
        + f" as {name[:40]!r}"
        for name, spellings in list(spellings_by_name.items())[:MAX_LISTED_VALUES]
    ]
    if len(spellings_by_name) > len(descriptions):
        descriptions.append(f"the spellings of {len(spellings_by_name) - len(descriptions):,} more classes")
    log.warning("%s: merged the labels %s. Rename any that are different classes.", location, "; ".join(descriptions))


def list_training_classes(labels: pd.Series, names: Sequence[str]) -> list[str]:
    """Return the training classes: `names`, NLI_CLASSES for NLI data, or else the distinct `labels`."""
    spellings = {get_class_key(name): name for name in names}
    names_by_label = {label: spellings.setdefault(get_class_key(label), label) for label in labels.dropna().unique()}
    _log_merged_labels(labels, names_by_label, "--data.train")  # each file may have its own spelling
    distinct_names = sorted(set(names_by_label.values()), key=_get_sort_key)
    if "-1" in distinct_names and not names:
        remaining_names = ",".join(name for name in distinct_names if name != "-1")
        raise InputError(
            f"The label -1 may be a class, or mark an unlabelled row. Pass --data.labels {remaining_names},-1 to train "
            f"on it as a class, or --data.labels {remaining_names} to exclude its rows."
        )
    is_nli = len(set(distinct_names) & set(NLI_CLASSES)) > 1 and "not_entailment" not in distinct_names
    classes = list(names or (NLI_CLASSES if is_nli else distinct_names))
    if len(classes) < 2:
        raise InputError(
            f"Training needs at least two classes, and the data has only: {', '.join(classes)}. "
            "Add examples of another class to --data.train."
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} values, over the limit of {MAX_CLASSES:,} classes. "
            "Check that --data.columns label=COLUMN selects the class column."
        )
    return classes


def _get_sort_key(name: str) -> tuple[int, str]:
    integer_value = int(name) if re.fullmatch("-?[0-9]+", name) else 0
    return integer_value, name


def conform_labels(
    labels: pd.Series, classes: Sequence[str], location: str, hint: str = "", allow_extra: bool = False
) -> pd.Series:
    """Replace each label with its spelling in `classes`. The label -1 becomes missing unless it is a class.

    With `allow_extra`, labels outside `classes` are kept, provided that the other labels match.
    """
    spellings = {get_class_key(name): name for name in classes}
    distinct_labels = [label for label in labels.dropna().unique() if label != "-1" or label in classes]
    unknown_labels = sorted(label for label in distinct_labels if get_class_key(label) not in spellings)
    if unknown_labels and not (allow_extra and _are_extra_classes(unknown_labels, distinct_labels, classes)):
        message = (
            f"{location}: unknown label {format_values(unknown_labels, quote=True)}. "
            f"Its labels are {format_values(sorted(distinct_labels))}. The classes are {format_values(classes)}."
        )
        raise InputError(f"{message} {hint}".strip())
    return map_distinct(labels, {label: spellings.get(get_class_key(label), label) for label in distinct_labels}.get)


def _are_extra_classes(unknown_labels: Sequence[str], distinct_labels: Sequence[str], classes: Sequence[str]) -> bool:
    """Return False if the `unknown_labels` may instead be other names or numbers for the model's own classes."""
    class_keys = set(map(get_class_key, classes))
    matched_count = len(class_keys & set(map(get_class_key, distinct_labels)))
    if matched_count == len(class_keys):
        return True
    if all(re.fullmatch("-?[0-9]+", label) for label in distinct_labels):
        for shift in (-1, 1):  # 0-based versus 1-based numbering
            if all(str(int(label) + shift) in class_keys for label in distinct_labels):
                return False
    return matched_count > 2 * min(len(unknown_labels), len(class_keys) - matched_count)
