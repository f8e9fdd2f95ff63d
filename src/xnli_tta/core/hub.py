"""Downloads from the Hugging Face hub, with a fallback to its local cache when offline."""

import http.client
import logging
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import constants, errors, utils

from xnli_tta.core.redaction import redact_secrets
from xnli_tta.core.storage import write_text
from xnli_tta.core.weights import BIN_FILES, CONVERSION_URL, SAFETENSORS_FILES, find_conversion, find_legacy_weights
from xnli_tta.errors import InputError

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 3
METADATA_FILE_PATTERNS = ["*.json", "*.spm", "*.model", "*.txt"]
WEIGHT_FILES = [SAFETENSORS_FILES, BIN_FILES]  # in order of preference
CONFIG_FILES = ("config.json", "tokenizer_config.json")  # without them, a model may load with incorrect defaults
MAX_ERROR_LENGTH = 700
DOWNLOAD_ADVICE = "Run the same command with --download_only on a machine with network access."


class UnavailableError(InputError):
    """A model or data set cannot be fetched. `is_not_found` is False if it may exist, as after a timeout."""

    def __init__(self, message: str, is_not_found: bool) -> None:
        super().__init__(message)
        self.is_not_found = is_not_found

    @staticmethod
    def raise_combined_error(causes: Sequence[UnavailableError]) -> None:
        """Raise one error that combines the distinct messages of `causes`, if there are any."""
        if causes:
            message = "\n".join(dict.fromkeys(map(str, causes)))
            raise UnavailableError(message, all(cause.is_not_found for cause in causes))


def is_url_reachable(url: str) -> bool:
    try:
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.urlopen(request, timeout=CONNECT_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code not in (500, 502, 503, 504)
    except OSError, http.client.HTTPException:
        return False
    return True


@cache
def is_online() -> bool:
    """Probe the hub once. If it is unreachable, set HF_HUB_OFFLINE, which avoids one timeout per file."""
    if not constants.HF_HUB_OFFLINE and not is_url_reachable(constants.ENDPOINT):
        log.info("The hub did not respond within %d seconds. Using the local cache.", CONNECT_TIMEOUT_SECONDS)
        constants.HF_HUB_OFFLINE = True
        os.environ["HF_HUB_OFFLINE"] = "1"
    return not constants.HF_HUB_OFFLINE


def fetch_snapshot(
    name: str,
    patterns: Sequence[str],
    revision: str | None = None,
    show_progress: bool = False,
    repo_type: str = "model",
) -> Path:
    """Download the files of a model or data set that match `patterns`, and return its snapshot directory."""
    is_offline = not is_online()
    hide_progress = not show_progress and not utils.are_progress_bars_disabled()
    try:
        if hide_progress:
            utils.disable_progress_bars()
        # Without `local_files_only`, the client tries to download a commit's missing files even when offline.
        snapshot_directory = huggingface_hub.snapshot_download(
            name, repo_type=repo_type, revision=revision, allow_patterns=list(patterns), local_files_only=is_offline
        )
        return Path(snapshot_directory)
    except Exception as error:  # the hub client and its HTTP library share no base class
        if snapshot_path := getattr(error, "snapshot_path", None):  # IncompleteSnapshotError
            return _require_complete_snapshot(name, Path(snapshot_path), patterns, repo_type)
        raise _convert_hub_error(name, error, is_offline) from None
    finally:
        if hide_progress:
            utils.enable_progress_bars()


def _require_complete_snapshot(name: str, snapshot_directory: Path, patterns: Sequence[str], repo_type: str) -> Path:
    """Return `snapshot_directory` if only optional files are missing: README.md and METADATA_FILE_PATTERNS."""
    optional_patterns = [*METADATA_FILE_PATTERNS, "README.md"]
    required_patterns = [*CONFIG_FILES, *(pattern for pattern in patterns if pattern not in optional_patterns)]
    missing_files = [
        file.path
        for file in huggingface_hub.get_cached_repo_tree(name, repo_type=repo_type, revision=snapshot_directory.name)
        if _matches_any_pattern(file.path, patterns) and _matches_any_pattern(file.path, required_patterns)
        if not (snapshot_directory / file.path).is_file()
    ]
    if missing_files:
        message = f"The cached copy of {name} is missing {', '.join(missing_files[:3])}, and the hub is unreachable."
        raise UnavailableError(f"{message} {DOWNLOAD_ADVICE}", is_not_found=False) from None
    return snapshot_directory


def _matches_any_pattern(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path, pattern) for pattern in patterns)


def _convert_hub_error(name: str, error: Exception, is_offline: bool) -> UnavailableError:
    if is_offline:
        message = f"Directory {name} not found, and there is no cached copy from the hub. {DOWNLOAD_ADVICE}"
        return UnavailableError(message, is_not_found=True)
    message = f"Directory {name} not found, and its download from the hub failed: {_format_hub_error(error)}"
    if isinstance(error, errors.GatedRepoError):
        return UnavailableError(
            f"{message} Accept its terms on its hub page, then run `hf auth login`.", is_not_found=False
        )
    return UnavailableError(message, is_not_found=isinstance(error, errors.RepositoryNotFoundError))


def _format_hub_error(error: Exception) -> str:
    """Return the whole message on one line, because its first line has only the status code."""
    message = " ".join(str(error).split()) or type(error).__name__
    return redact_secrets(message)[:MAX_ERROR_LENGTH]


def fetch_weights(name: str, revision: str | None = None) -> Path:
    """Return a snapshot with the model's configuration, its tokenizer, and weights that load without unpickling.

    In order of preference: the model's own safetensors, a verified conversion to safetensors, a zip-format `.bin`.
    """
    snapshot_directory = fetch_snapshot(name, METADATA_FILE_PATTERNS, revision)
    try:
        fetch_snapshot(name, [*METADATA_FILE_PATTERNS, SAFETENSORS_FILES], snapshot_directory.name, show_progress=True)
    except UnavailableError:
        if (
            is_online()
            or any(snapshot_directory.glob(SAFETENSORS_FILES))
            or not any(snapshot_directory.glob(BIN_FILES))
        ):
            raise
    if any(snapshot_directory.glob(SAFETENSORS_FILES)):
        return snapshot_directory

    # The verified commit is recorded as a ref in the hub's cache, so that a copy of that cache works offline.
    reference_path = snapshot_directory.parents[1] / "refs" / f"safetensors-of-{snapshot_directory.name}"
    conversion_commit = reference_path.read_text() if reference_path.is_file() else None
    has_loadable_bin = any(snapshot_directory.glob(BIN_FILES)) and not find_legacy_weights(snapshot_directory)
    conversion_message = (
        f"The hub has no conversion of this revision: request one at {CONVERSION_URL}, then rerun the command."
    )
    if not is_online():
        conversion_message = f"Its conversion to safetensors is not on disk. {DOWNLOAD_ADVICE}"
    elif not conversion_commit and not has_loadable_bin:
        try:
            conversion_commit = find_conversion(name, snapshot_directory.name, METADATA_FILE_PATTERNS)
        except Exception as error:  # a mirror may serve files, but not discussions
            conversion_message = f"The search for its conversion to safetensors failed: {_format_hub_error(error)}"
    if conversion_commit:
        converted_directory = fetch_snapshot(
            name, [*METADATA_FILE_PATTERNS, SAFETENSORS_FILES], conversion_commit, show_progress=True
        )
        if not reference_path.is_file():
            log.info("Using the hub's safetensors conversion of %s, at commit %s.", name, conversion_commit[:8])
            write_text(reference_path, conversion_commit)
        return converted_directory

    snapshot_directory = fetch_snapshot(
        name, [*METADATA_FILE_PATTERNS, BIN_FILES], snapshot_directory.name, show_progress=True
    )
    if not any(snapshot_directory.glob(BIN_FILES)):
        message = f"{name} has no weights on disk or on the hub. Fetch them with --download_only."
        raise UnavailableError(message, is_not_found=True)
    if find_legacy_weights(snapshot_directory):
        raise UnavailableError(
            f"{name} has weights only in the pickle format of torch before 1.6, which can run arbitrary code and is "
            f"never loaded. {conversion_message} Or choose a model that has a model.safetensors file.",
            is_not_found=False,
        )
    return snapshot_directory


def require_weights(
    names: Sequence[str], earlier_errors: Sequence[UnavailableError] = (), download: bool = False
) -> None:
    """If offline or `download` is set, fetch the models `names`. Raise failures and `earlier_errors` together."""
    fetch_errors = list(earlier_errors)
    if names and (download or not is_online()):
        for name in dict.fromkeys(names):
            try:
                fetch_weights(name)
            except UnavailableError as error:
                fetch_errors.append(error)
    UnavailableError.raise_combined_error(fetch_errors)
    if download:
        log.info("All files that this command needs are downloaded.")
