"""The command line: argument parsing, process set-up and exit statuses."""

import argparse
import dataclasses
import errno
import gc
import importlib
import inspect
import io
import itertools
import logging
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.core.config import (
    convert_to_config,
    dump_config,
    find_config,
    list_packaged_configs,
    merge_configs,
    read_config,
)
from xnli_tta.core.redaction import redact_secrets
from xnli_tta.errors import InputError, Interrupted, TranslatorError
from xnli_tta.runtime.shutdown import exit_without_teardown
lazy from xnli_tta.core.storage import get_cache_directory

COMMANDS = {
    "fit": "fine-tune an encoder on English data",
    "tta-test": "score every view of a test set, combine the scores and report",
    "translate": "write translated views to a file",
    "aggregate": "fit and report again from saved scores, for one run or several",
    "predict": "label a file",
    "audit": "count the rows that data sets share",
    "demo": "run fit and tta-test on a small packaged sample",
}
FLAG_ALIASES = {"--encoding": "--data.encoding"}
INPUT_ERROR_STATUS = 2
TRANSLATOR_ERROR_STATUS = 3
HUGE_PAGE_SETTING_PATH = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class CommandParser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message.strip()} (see {self.prog} --help)")


def load_command(name: str) -> Callable[..., Any]:
    name = name.replace("-", "_")
    return getattr(importlib.import_module(f"xnli_tta.commands.{name}"), name)


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    config_names = ", ".join(list_packaged_configs())
    parser.add_argument(
        "--config", action="append", help=f"A YAML file, or one of: {config_names}. Later files override earlier ones."
    )
    parser.add_argument("--print_config", action="store_true", help="Print the full config and exit.")


def normalize_flags(flags: Sequence[str], switch_names: Collection[str]) -> list[str]:
    """Resolve FLAG_ALIASES, set a switch without a value to true, and parse a W&B sweep's --flag=None as null."""
    normalized_flags = []
    for flag, next_argument in itertools.zip_longest(flags, flags[1:], fillvalue="--"):
        name, separator, value = flag.partition("=")
        name = FLAG_ALIASES.get(name, name)
        if name.startswith("--") and value == "None":
            value = "null"
        if name.startswith("--") and name[2:] in switch_names and not separator and next_argument.startswith("-"):
            separator = "="
            value = "true"
        normalized_flags.append(name + separator + value)
    return normalized_flags


def run_command(name: str, arguments: Sequence[str]) -> None:
    function = load_command(name)
    parameters = inspect.signature(function).parameters
    description = (inspect.getdoc(function) or "").partition("\n")[0]
    epilog = "A boolean flag without a value is set to true."
    if "data" in parameters:
        epilog += " --encoding is an alias of --data.encoding."
    parser = CommandParser(prog=f"xnli-tta {name}", description=description, epilog=epilog)
    # For --help only: config_parser consumes these flags, so that other flags override files in any position.
    add_config_flags(parser)
    parser.add_function_arguments(function)

    config_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    add_config_flags(config_parser)
    config_flags, flags = config_parser.parse_known_args(arguments)
    config_paths = [find_config(config) for config in config_flags.config or []]
    section_names = ["trainer", *(key for key in parameters if dataclasses.is_dataclass(parameters[key].default))]
    config = parser.parse_object(merge_configs([read_config(path, section_names) for path in config_paths]))
    switch_names = [key for key, default in parser.get_defaults().items() if default is False]
    namespace = parser.instantiate(parser.parse_args(normalize_flags(flags, switch_names), namespace=config))
    keyword_arguments = {key: namespace[key] for key in parameters}
    if config_flags.print_config:
        print(dump_config(convert_to_config(**keyword_arguments)), end="")
        return
    if config_paths:
        require_distinct_outputs(name, keyword_arguments, config_paths)
    function(**keyword_arguments)


def format_error(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
        message = (
            f"{error.strerror}, while writing to the temporary directory {tempfile.gettempdir()} or the cache "
            f"{get_cache_directory()}. Free disk space, or set TMPDIR or XNLI_TTA_CACHE to another directory."
        )
    return redact_secrets(message).encode(errors="backslashreplace").decode()


def run_arguments(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    name = arguments[0] if arguments else None
    try:
        if name in COMMANDS:
            run_command(name, arguments[1:])
        elif name in ("-h", "--help"):
            command_list = "\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items())
            print(f"usage: xnli-tta COMMAND [--help] [flags]\n\n{command_list}")
        else:
            problem = f"xnli-tta has no command {name!r}" if name else "No command was specified"
            raise InputError(f"{problem}. The commands are {', '.join(COMMANDS)}.")
    except BrokenPipeError:  # as with `| head`
        return 128 + signal.SIGPIPE
    except (InputError, OSError, TranslatorError) as error:
        print(f"error: {format_error(error)}", file=sys.stderr)
        return TRANSLATOR_ERROR_STATUS if isinstance(error, TranslatorError) else INPUT_ERROR_STATUS
    return 0


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record))


def print_redacted_traceback(_type: object, error: BaseException, _traceback: object) -> None:
    print(redact_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def raise_interrupted(signal_number: int, _frame: object) -> NoReturn:
    raise Interrupted(signal_number)


def configure_allocators() -> None:
    """Set process-wide allocator options, which torch and Arrow read once. Only the command line may do this."""
    # Arrow's default pool retains freed memory, which NumPy then cannot use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Transparent huge pages shorten a CPU training step by a sixth.
    if os.access(HUGE_PAGE_SETTING_PATH, os.R_OK) and "[madvise]" in HUGE_PAGE_SETTING_PATH.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter())
    logger = logging.getLogger("xnli_tta")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, raise_interrupted)
    sys.excepthook = print_redacted_traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a file name that is not UTF-8
    configure_allocators()
    configure_logging()
    # Imports create millions of long-lived objects, and collections that traverse them increase startup time.
    gc.set_threshold(100_000)
    exit_without_teardown(run_arguments(sys.argv[1:]))
