"""Silencing transformers while a model loads, without changing the host process's settings."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers

logging_lock = threading.RLock()


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars, and then restore the host process's settings."""
    with logging_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        previous_hook = transformers.logging.set_tqdm_hook(_create_hidden_progress_bar)
        try:
            yield
        finally:
            transformers.logging.set_tqdm_hook(previous_hook)
            transformers.logging.set_verbosity(verbosity)


def _create_hidden_progress_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})
