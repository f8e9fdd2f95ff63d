"""Data sets whose layout the datasets library resolves: hub repositories, and directories with a data set card.

The library's CSV and JSON loaders infer types, so the class `None` becomes null and the id `00001` becomes 1.
Such files are therefore only located with the library, and are parsed by `data.formats`.
"""

import glob
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import datasets

from xnli_tta.core.hub import UnavailableError, fetch_snapshot, is_online
from xnli_tta.data.columns import ColumnMapping, normalize_column_name
from xnli_tta.data.directories import SPLIT_KEYWORDS, MissingSplitError
from xnli_tta.data.formats.rows import ROW_BATCH_SIZE, SUFFIXES, File, get_file_format
from xnli_tta.data.formats.tables import get_class_names, read_batches

TEXT_BUILDERS = ("csv", "json")
HUB_URL_PREFIX = "hf://datasets/"
# Parser options that a card may set, and that `data.formats` cannot infer from a file.
LAYOUT_OPTIONS = ("names", "usecols", "skiprows", "nrows", "skipfooter", "comment", "escapechar", "field")


@dataclass(frozen=True)
class SplitFiles:
    """The files of one split, in reading order."""

    paths: list[File]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of each ClassLabel, by normalized column name


def find_text_files(name: str, split: str) -> SplitFiles | None:
    """Return the CSV, TSV or JSON files of `split`, or None if `read_dataset_tables` must read the data set."""
    if Path(name).is_dir():
        return _resolve_text_files(name, split)
    return _fetch_text_files(name, split)


@cache
def _fetch_text_files(name: str, split: str) -> SplitFiles | None:
    if is_online():
        return _resolve_text_files(name, split)
    try:
        snapshot_directory = fetch_snapshot(name, ["README.md"], repo_type="dataset")
    except UnavailableError:
        return None  # the library's own cache may have the data set
    return _resolve_text_files(str(snapshot_directory), split)


def _resolve_text_files(name: str, split: str) -> SplitFiles | None:
    try:
        builder = datasets.load_dataset_builder(name)
    except Exception:  # `read_dataset_tables` raises the same error, and reports it
        return None
    if builder.name not in TEXT_BUILDERS or _has_layout_options(builder.config):
        return None
    urls_by_split = {str(split_name): urls for split_name, urls in (builder.config.data_files or {}).items()}
    urls = urls_by_split.get(split) or urls_by_split.get(SPLIT_KEYWORDS.get(split, split))
    if urls is None and split.isidentifier():
        raise MissingSplitError(
            f"The data set {name} has no such split: {split}. Pass one of {', '.join(urls_by_split)} after a colon."
        )
    if urls is None or not all(map(_is_supported_file, urls)):  # `split` may be an expression, such as train[:10%]
        return None
    class_names = _get_declared_class_names(builder.info.features)
    ambiguous_columns = [column for column, names in class_names.items() if any(map(str.isdecimal, names))]
    if ambiguous_columns and builder.name == "json":
        return None  # the library distinguishes the index 1 from the class name "1" by its JSON type
    paths_by_url = _fetch_files(name, [url for split_urls in urls_by_split.values() for url in split_urls])
    for column in ambiguous_columns:
        if _contains_only_class_names(paths_by_url.values(), column, class_names[column]):
            del class_names[column]
    return SplitFiles([paths_by_url[url] for url in urls], class_names)


def _fetch_files(name: str, urls: Sequence[str]) -> dict[str, Path]:
    """Return the local path of each URL. Offline, the library needs all splits' files to resolve a card."""
    if Path(name).is_dir():
        return {url: Path(url) for url in urls}
    patterns = [glob.escape(_get_repository_path(url)) for url in urls]
    snapshot_directory = fetch_snapshot(name, ["README.md", *patterns], show_progress=True, repo_type="dataset")
    return {url: snapshot_directory / _get_repository_path(url) for url in urls}


def _contains_only_class_names(paths: Iterable[Path], column_name: str, class_names: Sequence[str]) -> bool:
    """Return True if a CSV column stores numeric `class_names` themselves, and False if it stores their indices."""
    columns = ColumnMapping({"text": column_name})
    allowed_cells = [*class_names, "", "-1"]
    return all(batch["text"].isin(allowed_cells).all() for path in paths for batch in read_batches(path, columns))


def _has_layout_options(config: Any) -> bool:
    if any(getattr(config, option, None) for option in LAYOUT_OPTIONS):
        return True
    return getattr(config, "header", 0) not in ("infer", 0) or config.encoding not in (None, "utf-8")


def _is_supported_file(url: str) -> bool:
    is_external = "://" in url and not url.startswith(HUB_URL_PREFIX)
    return not is_external and get_file_format(Path(url)) in SUFFIXES


def _get_repository_path(url: str) -> str:
    """Return PATH of `hf://datasets/OWNER/NAME@REVISION/PATH`."""
    return url.removeprefix(HUB_URL_PREFIX).split("/", 2)[-1]


def _get_declared_class_names(features: datasets.Features | None) -> dict[str, list[str]]:
    if features is None:
        return {}
    schema = features.arrow_schema
    return {normalize_column_name(name): get_class_names(schema, name) for name in schema.names}


def read_dataset_tables(
    name: str, split: str, language: str | None, file_pattern: str | None = None
) -> Iterator[pa.Table]:
    """Yield the tables of `split` through the datasets library, with a constant `language` column if it is set."""
    dataset = _load_dataset(name, split, data_files={split: file_pattern} if file_pattern else None)
    if dataset.info.builder_name == "csv":
        # The first load provides the column names, which are needed to disable type inference.
        features = {
            column_name: feature if isinstance(feature, datasets.ClassLabel) else datasets.Value("string")
            for column_name, feature in dataset.features.items()
        }
        dataset = _load_dataset(name, split, features=datasets.Features(features), keep_default_na=False, na_values="")
    for table in dataset.with_format("arrow").iter(ROW_BATCH_SIZE):
        if language:
            table = table.append_column("language", pa.array([language] * len(table)))
        yield table.replace_schema_metadata(dataset.features.arrow_schema.metadata)


def _load_dataset(name: str, split: str, **options: Any) -> datasets.Dataset:
    # `is_online` sets HF_HUB_OFFLINE, which datasets reads on import, so it must precede the first use of `datasets`.
    is_offline = not Path(name).exists() and not is_online()
    try:
        return datasets.load_dataset(name, split=split, verification_mode="no_checks", **options)
    except Exception as error:  # the hub client, its HTTP library and the builders share no base class
        if str(error).startswith("Unknown split"):
            raise MissingSplitError(f"The data set {name} has no such split: {error}") from error
        reason = "it is not on disk. Fetch it with --download_only on a networked machine." if is_offline else error
        raise UnavailableError(f"Cannot load the data set {name}:{split}: {reason}", is_offline) from error
