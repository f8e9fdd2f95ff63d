"""Loading the user's code from a `module:name` reference: a translator, a view or an aggregation method."""

import functools
import importlib
import inspect
import marshal
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from xnli_tta.core.redaction import redact_secrets
from xnli_tta.core.storage import compute_file_fingerprint, compute_fingerprint
from xnli_tta.errors import InputError, Interrupted

PLUGIN_REFERENCE = re.compile(r"[\w.]+:\w+")
MAX_ERROR_LENGTH = 500

_code_fingerprints: dict[str, tuple[Any, str]] = {}  # the target and its code's fingerprint, by reference


@dataclass(frozen=True)
class Plugin:
    reference: str
    target: Any  # the function or class
    fingerprint: str  # of `reference`, and of the target's `revision` attribute or else its source files


def load_plugin(reference: str, role: str) -> Plugin:
    """Import the callable `module:name`. `role`, such as "translator", names it in error messages."""
    module_name, _, attribute_name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` adds it, and an installed script does not
        sys.path.append(str(Path.cwd()))
    with convert_plugin_errors(InputError, f"Cannot load the {role} {reference}"):
        module = importlib.import_module(module_name)
        target = getattr(module, attribute_name)
    if not callable(target):
        raise InputError(f"The {role} {reference} must be a function or a class, not a {type(target).__name__}.")
    revision = getattr(target, "revision", None) or _get_code_fingerprint(reference, module, target)
    fingerprint = compute_fingerprint([reference, str(revision)])  # part of stored cache keys
    return Plugin(reference, target, fingerprint)


@contextmanager
def convert_plugin_errors(error_type: type[Exception], context: str) -> Iterator[None]:
    """Raise the exceptions and `sys.exit` calls of the user's code as `error_type`, without secrets."""
    try:
        yield
    except Interrupted:
        raise
    except (Exception, SystemExit) as error:
        description = redact_secrets(f"{type(error).__name__}: {error}")[:MAX_ERROR_LENGTH]
        traceback_text = "".join(traceback.format_exception(error))
        # A traceback prints the cause's message, so omit a cause that contains a secret.
        cause = error if redact_secrets(traceback_text) == traceback_text else None
        raise error_type(f"{context}: {description}") from cause


def _get_code_fingerprint(reference: str, module: ModuleType, target: Any) -> str:
    """Hash the source files once per `target`, because editing them does not change code that is already imported."""
    cached_target, fingerprint = _code_fingerprints.get(reference, (None, ""))
    if cached_target is not target:
        fingerprint = _compute_code_fingerprint(module, target)
        _code_fingerprints[reference] = (target, fingerprint)
    return fingerprint


def _compute_code_fingerprint(module: ModuleType, function: Any) -> str:
    """Hash the file of `module`, and the file that defines `function` if it is a different file."""
    definition = inspect.unwrap(function)
    while isinstance(definition, functools.partial):
        definition = inspect.unwrap(definition.func)
    if not inspect.isroutine(definition):  # an instance with a __call__ method
        definition = inspect.unwrap(type(definition).__call__)
    code = getattr(definition, "__code__", None)
    file_names = [getattr(module, "__file__", None), code.co_filename if code else None]
    paths = dict.fromkeys(Path(name).resolve() for name in file_names if name and Path(name).is_file())
    file_hashes = list(map(compute_file_fingerprint, paths))
    if file_hashes:
        return "".join(file_hashes)
    # `python -c` or a notebook. Marshal's version 2 does not depend on reference counts.
    command_line = sys.orig_argv if sys.argv[:1] == ["-c"] else None
    return compute_fingerprint([marshal.dumps(code, 2), command_line])
