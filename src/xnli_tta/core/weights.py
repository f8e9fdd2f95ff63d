"""Model weights in formats that load without running pickled code.

torch loads a `.bin` file under `weights_only=True` only in the zip format of torch 1.6 and later. For older files, the
hub's conversion bot has often opened a pull request that adds the same weights as safetensors.
"""

import zipfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

lazy from huggingface_hub import HfApi, RepoFile

from xnli_tta.errors import InputError

SAFETENSORS_FILES = "model*.safetensors"
BIN_FILES = "pytorch_model*.bin"
CONVERSION_AUTHOR = "SFconvertbot"
CONVERSION_TITLE = "Adding `safetensors` variant of this model"
CONVERSION_URL = "https://huggingface.co/spaces/safetensors/convert"
UNUSED_FILES = ("generation_config.json",)  # added to many repositories after their conversion


def find_legacy_weights(directory: Path) -> Path | None:
    """Return a weight file in the pre-1.6 pickle format, if `directory` has no other weights to load."""
    if any(directory.glob(SAFETENSORS_FILES)):
        return None
    for path in sorted(directory.glob(BIN_FILES)):
        with path.open("rb") as file:
            if file.read(1) == b"\x80" and not zipfile.is_zipfile(file):  # pickle's PROTO opcode
                return path
    return None


def require_safe_weights(directory: Path) -> Path:
    """Return a local model's `directory`, or raise if its weights could be loaded only by unpickling them."""
    if path := find_legacy_weights(directory):
        raise InputError(
            f"{path} is in the pickle format of torch before 1.6, which can run arbitrary code and is never loaded. "
            "If the model is from the Hugging Face hub, pass its hub name, so that the hub's safetensors conversion "
            f"is used. Otherwise put a model.safetensors from its author into {directory}."
        )
    return directory


def find_conversion(name: str, commit: str, patterns: Sequence[str]) -> str | None:
    """Return the commit of a pull request that adds safetensors to the model `name` as it is at `commit`.

    The pull request must be the conversion bot's, be one commit on top of the history of `commit`, and leave the
    `.bin` weights and every file that matches `patterns` as they are at `commit`. No conversion is requested.
    """
    api = HfApi()
    references = [
        discussion.git_reference
        for discussion in api.get_repo_discussions(name, author=CONVERSION_AUTHOR, discussion_type="pull_request")
        if (discussion.author, discussion.title, discussion.status) == (CONVERSION_AUTHOR, CONVERSION_TITLE, "open")
        and discussion.is_pull_request
    ]
    if not references:
        return None
    ancestor_commits = {ancestor.commit_id for ancestor in api.list_repo_commits(name, revision=commit)}
    expected_blobs = _select_blobs(_list_blobs(api, name, commit), [*patterns, BIN_FILES])
    for reference in references:
        head, *parents = api.list_repo_commits(name, revision=reference)
        if not parents or parents[0].commit_id not in ancestor_commits:
            continue
        blobs = _list_blobs(api, name, head.commit_id)
        if _select_blobs(blobs, [SAFETENSORS_FILES]) and _select_blobs(blobs, [*patterns, BIN_FILES]) == expected_blobs:
            return head.commit_id
    return None


def _list_blobs(api: HfApi, name: str, commit: str) -> dict[str, str]:
    entries = api.list_repo_tree(name, revision=commit)
    return {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}


def _select_blobs(blobs: dict[str, str], patterns: Sequence[str]) -> dict[str, str]:
    ignored_paths = (*UNUSED_FILES, "model.safetensors.index.json")
    return {
        path: blob
        for path, blob in blobs.items()
        if path not in ignored_paths and any(fnmatch(path, pattern) for pattern in patterns)
    }
