"""Resolving the model paths of a run directory that was moved together with its models."""

import logging
from pathlib import Path

from xnli_tta.core.settings import RunSettings, TranslatorSettings
from xnli_tta.model.metadata import METRICS_FILE

log = logging.getLogger(__name__)


def resolve_location(name: str) -> str:
    """Return the absolute path of a local model, and any other name unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def relocate_path(recorded_path: str, run_directory: Path) -> str:
    """Return the new location of an absolute path that no longer exists, or `recorded_path` if none is found.

    The new location is the longest suffix of the path that exists under `run_directory` or one of its parents.
    """
    path = Path(recorded_path)
    if not path.is_absolute() or path.exists():
        return recorded_path
    for start_index in range(1, len(path.parts)):
        for directory in (run_directory, *run_directory.parents):
            if (candidate_path := directory.joinpath(*path.parts[start_index:])).exists():
                log.info("%s no longer exists. Using %s.", recorded_path, candidate_path)
                return str(candidate_path)
    return recorded_path


def relocate_settings(settings: RunSettings, aggregator_path: str | Path) -> RunSettings:
    """Return an aggregator's `settings` with the current paths of its checkpoint, experts and translation models."""
    path = Path(aggregator_path).expanduser().resolve()
    run_directory = path if path.is_dir() else path.parent
    checkpoint_location = relocate_path(settings["checkpoint"], run_directory)
    if is_missing_path(checkpoint_location):  # the run may be inside a fit directory that was renamed
        fit_directories = (directory for directory in run_directory.parents if (directory / METRICS_FILE).is_file())
        checkpoint_location = str(next(fit_directories, checkpoint_location))
    experts = {name: relocate_path(location, run_directory) for name, location in settings["experts"].items()}
    translator = settings["translator"]
    routes = {pair: relocate_path(route, run_directory) for pair, route in (translator["routes"] or {}).items()}
    translator_name = relocate_path(translator["name"], run_directory)
    translator = TranslatorSettings(name=translator_name, beams=translator["beams"], routes=routes or None)
    return {**settings, "checkpoint": checkpoint_location, "experts": experts, "translator": translator}


def is_missing_path(location: str) -> bool:
    return Path(location).is_absolute() and not Path(location).exists()
