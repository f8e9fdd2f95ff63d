"""Parsing and reading a data argument: a file, a directory, the official XNLI archive, or a data set by name."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from xnli_tta.core.hub import fetch_snapshot
from xnli_tta.core.storage import compute_file_fingerprint, compute_fingerprint
from xnli_tta.data.archives import OFFICIAL_XNLI, find_official_examples, list_local_archives
from xnli_tta.data.columns import ColumnMapping, get_text_columns
from xnli_tta.data.directories import (
    DEFAULT_SPLIT,
    SPLIT_KEYWORDS,
    has_named_splits,
    list_split_files,
    list_visible_files,
    needs_datasets_library,
)
from xnli_tta.data.formats.rows import (
    SUFFIXES,
    File,
    Row,
    get_file_format,
    iterate_table_rows,
    open_file,
    read_rows,
)
from xnli_tta.data.formats.tables import convert_arrow_tables, read_batches
from xnli_tta.data.hub_datasets import SplitFiles, find_text_files, read_dataset_tables
from xnli_tta.data.languages import XNLI_LANGUAGES, get_base_language, parse_language_tag
from xnli_tta.data.messages import format_path, format_values
from xnli_tta.errors import InputError
from xnli_tta.options import CommaList, DataOptions, split_list

log = logging.getLogger(__name__)

HUB_NAMES = {"mnli": "nyu-mll/multi_nli", "snli": "stanfordnlp/snli", "xnli": "facebook/xnli"}
MNLI_SPLITS = {"validation": "validation_matched", "test": "validation_mismatched"}  # its test labels are not public
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SAMPLE_DIRECTORY = Path(__file__).parent.parent / "sample"
FILE_SUFFIXES = (*SUFFIXES, ".gz", ".xls", ".zip")


@dataclass(frozen=True)
class Source:
    """A file, or a directory or a data set's name with a split."""

    name: str
    split: str | None = None

    @classmethod
    def parse(cls, argument: str | Path, default_split: str) -> Source:
        text = str(argument)
        expanded_path = os.path.expanduser(text)  # noqa: PTH111  # Path.expanduser raises on an unknown ~user
        name, _, split = text.partition(":")
        if Path(expanded_path).is_file():
            return cls(str(Path(expanded_path)))
        if name.lower() == OFFICIAL_XNLI:
            return cls(OFFICIAL_XNLI, split or default_split)
        if name.lower() in HUB_NAMES or name in HUB_NAMES.values():
            name = name.lower() if name.lower() in HUB_NAMES else name
            return cls(name, SPLIT_KEYWORDS.get(split.lower(), split) or default_split)
        if text and Path(expanded_path).is_dir():
            return cls(expanded_path, default_split if has_named_splits(Path(expanded_path)) else DEFAULT_SPLIT)
        if text.lower().endswith(FILE_SUFFIXES):
            return cls(str(Path(expanded_path)))
        directory, _, directory_split = expanded_path.rpartition(":")
        if directory and Path(directory).is_dir():
            return cls(directory, directory_split or default_split)
        if HUB_NAME.fullmatch(name):
            return cls(name, split or default_split)
        raise InputError(
            f"Invalid source: no file {text} exists, and it is not {', '.join(HUB_NAMES)}, {OFFICIAL_XNLI} "
            "or a hub name (owner/name). Check the path."
        )

    @classmethod
    def parse_list(cls, value: CommaList, default_split: str) -> list[Source]:
        # Path.exists raises on a name that is too long, which a comma-separated list may be.
        is_single_path = not isinstance(value, list | tuple) and os.path.exists(value)  # noqa: PTH110
        names = [str(value)] if is_single_path else split_list(value)
        if not names:
            raise InputError(f"The list of data sets {value!r} is empty. Pass a file, a directory or a hub name.")
        return [cls.parse(name, default_split) for name in names]

    @property
    def is_builtin(self) -> bool:
        return self.name in (*HUB_NAMES, *HUB_NAMES.values(), OFFICIAL_XNLI)

    @property
    def is_file(self) -> bool:
        return self.split is None

    @property
    def is_directory(self) -> bool:
        return not self.is_file and not self.is_builtin and Path(self.name).is_dir()

    @property
    def is_hub_xnli(self) -> bool:
        return self.name in ("xnli", HUB_NAMES["xnli"])

    def list_files(self, options: DataOptions = DataOptions()) -> list[Path]:
        """Return every local file that reading this source may open, except those in a download cache."""
        if self.name == OFFICIAL_XNLI and not self.is_file:
            return list_local_archives(options.archives)
        if self.is_directory and needs_datasets_library(Path(self.name)):
            return list_visible_files(Path(self.name))
        if self.is_directory:
            return list_split_files(Path(self.name), str(self.split))
        return [Path(self.name)] if self.is_file else []

    def compute_fingerprint(self) -> str:
        if self.is_directory:
            return compute_fingerprint([self.split, *map(compute_file_fingerprint, self.list_files())])
        return compute_file_fingerprint(Path(self.name)) if self.is_file else str(self)

    def __str__(self) -> str:
        name = format_path(self.name)
        return name if self.is_file else f"{name}:{self.split}"


def read_source(source: Source, options: DataOptions, labelled: bool) -> Iterator[pd.DataFrame]:
    """Yield tables as `read_batches` does. Languages that were not requested may be included.

    The row numbers of a directory's files continue from one file to the next.
    """
    columns = get_column_mapping(options, labelled)
    split_files = _resolve_split_files(source, options)
    if not split_files.paths:
        yield from convert_arrow_tables(read_hub_tables(source, get_requested_languages(options)), columns, str(source))
    elif not source.is_file and not source.is_builtin:
        log.info("%s: reading %s.", source, format_values(format_path(path.name) for path in split_files.paths))
    last_row_number = 0
    expected_columns: list[str] = []
    for path in split_files.paths:
        offset = last_row_number
        for batch in read_batches(path, columns, get_encoding(source, options), split_files.class_names):
            text_columns = get_text_columns(batch.columns)
            expected_columns = expected_columns or text_columns
            if text_columns and text_columns != expected_columns:
                raise InputError(
                    f"{path} has {' and '.join(text_columns)}, but the preceding files have "
                    f"{' and '.join(expected_columns)}. Use the same text columns in every file."
                )
            batch.index += offset
            last_row_number = batch.index[-1]
            yield batch


def read_raw_rows(source: Source, options: DataOptions) -> Iterator[Row]:
    """Yield every row with all its columns, numbered as `read_source` numbers them. Each file has its own header."""
    paths = resolve_files(source, options)
    if not paths:
        yield from iterate_table_rows(read_hub_tables(source, get_requested_languages(options)))
    last_row_number = 0
    for path in paths:
        offset = last_row_number
        for row in _read_file_rows(path, source, options):
            last_row_number = row.number + offset
            yield row._replace(number=last_row_number) if offset else row


def _read_file_rows(path: File, source: Source, options: DataOptions) -> Iterator[Row]:
    encoding = get_encoding(source, options)
    columns = get_column_mapping(options)
    with open_file(path, encoding) as stream:
        yield from read_rows(stream, path, columns, encoding, parse_numbers=True)


def locate_row(source: Source, options: DataOptions, row_number: int) -> tuple[str, int]:
    """Return the file that contains a row of `read_source`, and the row's number within that file."""
    paths = [] if source.is_file or source.is_builtin else resolve_files(source, options)
    if not paths:
        return str(source), row_number
    for path in paths[:-1]:
        last_row_number = max((row.number for row in _read_file_rows(path, source, options)), default=0)
        if row_number <= last_row_number:
            return str(path), row_number
        row_number -= last_row_number
    return str(paths[-1]), row_number


def read_raw_schema(source: Source, options: DataOptions) -> pa.Schema | None:
    """Return the column types, if the source declares them and they are the same in all its files."""
    paths = resolve_files(source, options)
    if not paths:
        return next(read_hub_tables(source, get_requested_languages(options))).schema
    if any(get_file_format(path) != ".parquet" for path in paths):
        return None
    schemas = []
    for path in paths:
        with open_file(path) as stream:
            schemas.append(pq.read_schema(stream))
    return schemas[0] if all(schema.equals(schemas[0]) for schema in schemas) else None


def get_column_mapping(options: DataOptions, labelled: bool = False) -> ColumnMapping:
    columns = ColumnMapping.from_flag(options.columns, options.has_multiple_sources)
    if labelled:
        return replace(columns, labelled=True)
    return replace(columns, ignored=(*columns.ignored, "label", "group"))


def get_requested_languages(options: DataOptions) -> list[str]:
    return [parse_language_tag(name, "--data.languages") for name in split_list(options.languages)]


def get_encoding(source: Source, options: DataOptions) -> str | None:
    return options.encoding if source.is_file or source.is_directory else None


def resolve_files(source: Source, options: DataOptions) -> Sequence[File]:
    """Return the files to read in order, or an empty list for a source that the datasets library reads."""
    return _resolve_split_files(source, options).paths


def _resolve_split_files(source: Source, options: DataOptions) -> SplitFiles:
    if source.name == OFFICIAL_XNLI and source.split:
        return SplitFiles([find_official_examples(options.archives, source.split)])
    if source.is_file or (source.is_directory and not needs_datasets_library(Path(source.name))):
        return SplitFiles(list(source.list_files()))
    if source.is_builtin:  # these are stored as Parquet
        return SplitFiles([])
    return find_text_files(source.name, str(source.split)) or SplitFiles([])


def read_hub_tables(source: Source, languages: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the tables of a source for which `resolve_files` returns an empty list."""
    name = HUB_NAMES.get(source.name, source.name)
    split = str(source.split)
    if source.is_hub_xnli:
        requested_codes = set(map(get_base_language, languages))
        codes = [code for code in XNLI_LANGUAGES if code in requested_codes]
        for code in codes or XNLI_LANGUAGES:
            yield from _read_xnli_tables(name, split, code)
        return
    if name == HUB_NAMES["mnli"]:
        split = MNLI_SPLITS.get(split, split)
    yield from read_dataset_tables(name, split, "en" if source.is_builtin else None)


def _read_xnli_tables(name: str, split: str, language: str) -> Iterator[pa.Table]:
    # Fetch only this language's files: datasets cannot resolve a partial download offline.
    file_pattern = f"{language}/{split}-*"
    directory = name if Path(name).is_dir() else str(fetch_snapshot(name, [file_pattern], repo_type="dataset"))
    row_count = 0
    for table in read_dataset_tables(directory, split, language, file_pattern):
        if split == "train":  # parallel across languages, but without three consecutive rows per premise
            table = table.append_column("group", pa.array(range(row_count, row_count + len(table))))
        row_count += len(table)
        yield table
