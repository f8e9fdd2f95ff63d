"""Process exit without the interpreter's module teardown, which takes seconds after importing torch."""

import atexit
import os
import sys
from importlib.machinery import NamespaceLoader
from pathlib import Path
from typing import NoReturn


class _ExitOnRelease:
    """Terminates the process when atexit releases it, which is after threads are joined and every handler has run."""

    def __init__(self, status: int) -> None:
        self.status = status

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except AttributeError, OSError, ValueError:
            return  # the normal teardown reports the failure
        os._exit(self.status)


def _is_user_code_loaded() -> bool:
    """Return True if a module was imported from outside Python's installation, its packages and xnli_tta."""
    package_directories = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    library_roots = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), *package_directories)
    top_level_modules = [module for name, module in list(sys.modules.items()) if "." not in name]
    paths = [getattr(module, "__file__", None) for module in top_level_modules]
    for module in top_level_modules:
        if isinstance(getattr(module, "__loader__", None), NamespaceLoader):  # a namespace package has no __file__
            paths.extend(module.__path__)
    return any(isinstance(path, str) and not path.startswith(library_roots) for path in paths)


def exit_without_teardown(status: int) -> NoReturn:
    """Exit with `status`. The teardown still runs if user code is loaded, which may need it to close its files."""
    if not _is_user_code_loaded():
        atexit.register(_ExitOnRelease(status))
    sys.exit(status)
