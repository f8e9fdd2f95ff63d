"""Validation that a command's output paths do not overwrite its input files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xnli_tta.core.ownership import (
    CONFIG_FILE,
    MANIFEST_FILE,
    MODEL_FILES,
    OUTPUT_FILES,
    find_files,
    get_fault_log_path,
)
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions, split_list
lazy from xnli_tta.data.sources import Source

DEFAULT_SPLITS = {
    "input": "test",
    "data.train": "train",
    "data.validation": "validation",
    "data.test": "test",
    "data.match": "test",
}
MODEL_DIRECTORY_FILES = (*MODEL_FILES, *OUTPUT_FILES["fit"])
RUN_DIRECTORY_FILES = ("aggregator.json", "scores.parquet")
# For each other flag that names inputs: the files that are read if its value is a directory.
DIRECTORY_FILES = {
    "translations": (),
    "checkpoint": MODEL_DIRECTORY_FILES,
    "model.name": MODEL_DIRECTORY_FILES,
    "experts": MODEL_DIRECTORY_FILES,
    "translator": MODEL_FILES,
    "aggregator": RUN_DIRECTORY_FILES,
    "run": RUN_DIRECTORY_FILES,
}
LIST_FLAGS = ("translations", "experts", "run")


def require_distinct_outputs(command: str, arguments: Mapping[str, Any], config_paths: Sequence[Path] = ()) -> None:
    """Raise InputError if `command` could replace or remove an input file in `arguments`, including via a link."""
    output_flag = "out" if command in OUTPUT_FILES else "output"
    if not arguments.get(output_flag):
        return
    output_path = Path(arguments[output_flag]).expanduser()
    if command in OUTPUT_FILES:
        output_paths = find_files(output_path, [*OUTPUT_FILES[command], CONFIG_FILE, MANIFEST_FILE])
    else:
        output_paths = [path for path in (output_path, get_fault_log_path(output_path)) if path.is_file()]
    if not output_paths:
        return
    output_file_ids = set(map(_get_file_id, output_paths))
    input_paths = list(_list_inputs(arguments))
    # A run's own config.yaml is exempt, because passing it reproduces that run.
    input_paths += [
        ("config", path) for path in config_paths if not (path.name == CONFIG_FILE and _is_in_run_directory(path))
    ]
    for input_flag, path in input_paths:
        if not path.is_file() or _get_file_id(path) not in output_file_ids:
            continue
        if input_flag == "model.name":
            raise InputError(f"--out {output_path} would replace the model that it starts from. Choose another --out.")
        raise InputError(
            f"--{output_flag} {output_path} would replace {path}, which is the input file of --{input_flag}. "
            f"Choose another --{output_flag}."
        )


def _is_in_run_directory(path: Path) -> bool:
    return path.with_name(MANIFEST_FILE).is_file()


def _get_file_id(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino


def _get_argument(arguments: Mapping[str, Any], flag: str) -> Any:
    name, _, field = flag.partition(".")
    return getattr(arguments.get(name), field, None) if field else arguments.get(name)


def _list_inputs(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Yield each local path that `arguments` names as an input, with its flag."""
    for flag, default_split in DEFAULT_SPLITS.items():
        if value := _get_argument(arguments, flag):
            with suppress(InputError):  # the command reports an unreadable source, before it writes
                for source in Source.parse_list(value, default_split):
                    yield from ((flag, path) for path in source.list_files(arguments.get("data", DataOptions())))
    for flag, patterns in DIRECTORY_FILES.items():
        value = _get_argument(arguments, flag)
        if not value:
            continue
        for name in split_list(value) if flag in LIST_FLAGS else [value]:
            path = Path(name.partition("=")[2] if flag == "experts" else name).expanduser()
            yield from ((flag, file_path) for file_path in [path, *find_files(path, patterns)])
