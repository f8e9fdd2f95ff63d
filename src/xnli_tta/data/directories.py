"""Assignment of a local directory's files to splits."""

import re
from collections import defaultdict
from pathlib import Path

from xnli_tta.data.formats.rows import SUFFIXES, get_file_format
from xnli_tta.errors import InputError

DEFAULT_SPLIT = "train"  # of a directory in which no path names a split, as in the datasets library
SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
SHARD_NAME_PATTERN = re.compile(r"(\w+)-\d{5}-of-\d{5}")
METADATA_NAME_PATTERN = re.compile(r"(dataset_infos?|dataset_dict|config)\.json|.*\.bad\.jsonl")
HIDDEN_PREFIXES = (".", "_", "~$")  # "~$" prefixes Excel lock files
CARD_LAYOUT_PATTERN = re.compile(rb"\A---\s.*?^(configs|dataset_info):", re.DOTALL | re.MULTILINE)


class MissingSplitError(InputError):
    """The data set exists, but the split does not."""


def list_visible_files(directory: Path) -> list[Path]:
    paths = []
    for parent, directory_names, file_names in directory.walk():
        directory_names[:] = [name for name in directory_names if not name.startswith(HIDDEN_PREFIXES)]
        paths += [parent / name for name in file_names if not name.startswith(HIDDEN_PREFIXES)]
    return sorted(paths)


def needs_datasets_library(directory: Path) -> bool:
    """Return True if a data set card defines the directory's layout, or it contains Arrow files."""
    card_path = directory / "README.md"
    if card_path.is_file() and CARD_LAYOUT_PATTERN.match(card_path.read_bytes()):
        return True
    return any(path.suffix == ".arrow" for path in list_visible_files(directory))


def _group_files_by_split(directory: Path) -> dict[str | None, list[Path]]:
    """Group the readable files by the split that their path names, or under None if it names no split."""
    paths = [path for path in list_visible_files(directory) if not METADATA_NAME_PATTERN.fullmatch(path.name)]
    paths = [path for path in paths if get_file_format(path) in SUFFIXES]
    # A .txt file is treated as documentation if there is any other format.
    table_paths = [path for path in paths if get_file_format(path) != ".txt"]
    files_by_split = defaultdict(list)
    for path in table_paths or paths:
        files_by_split[_find_split(path.relative_to(directory))].append(path)
    return dict(files_by_split)


def _find_split(relative_path: Path) -> str | None:
    shard_match = SHARD_NAME_PATTERN.match(relative_path.name)
    if shard_match and relative_path.parent.name == "data":
        return SPLIT_KEYWORDS.get(shard_match[1], shard_match[1])
    words = re.split(r"[-._ /0-9]+", relative_path.as_posix().lower())
    return next((SPLIT_KEYWORDS[word] for word in words if word in SPLIT_KEYWORDS), None)


def has_named_splits(directory: Path) -> bool:
    return needs_datasets_library(directory) or any(_group_files_by_split(directory))


def list_split_files(directory: Path, split: str) -> list[Path]:
    files_by_split = _group_files_by_split(directory)
    if not files_by_split:
        raise InputError(
            f"The directory {directory} has no file that ends in one of {', '.join(SUFFIXES)}. "
            "Save the examples in one of those formats."
        )
    if not any(files_by_split):
        files_by_split = {DEFAULT_SPLIT: files_by_split[None]}
    paths = files_by_split.get(SPLIT_KEYWORDS.get(split, split))
    if paths is None:
        splits = sorted(filter(None, files_by_split))
        raise MissingSplitError(
            f"The directory {directory} has no such split: {split}. Its splits are {', '.join(splits)}. "
            f"Pass one file, or a split as in {directory}:{splits[0]}."
        )
    _require_one_format_per_stem(paths)
    return paths


def _require_one_format_per_stem(paths: list[Path]) -> None:
    paths_by_stem: dict[Path, Path] = {}
    for path in paths:
        stem = path.with_name(path.name.removesuffix(".gz")).with_suffix("")
        first_path = paths_by_stem.setdefault(stem, path)
        if first_path != path:
            raise InputError(
                f"{first_path} and {path} may contain the same rows in two formats. Pass one, or move the other."
            )
