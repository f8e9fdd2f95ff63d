"""Resolving a checkpoint argument and reading its metadata, without loading any weights."""

import json
import logging
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

lazy import torch

from xnli_tta.core.hub import fetch_snapshot
from xnli_tta.core.ownership import MANIFEST_FILE
from xnli_tta.core.storage import check_version, read_json
from xnli_tta.data.labels import get_class_key, require_distinct_classes
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.data.sources import HUB_NAME
from xnli_tta.errors import InputError
from xnli_tta.model.metadata import METRICS_FILE, TrainingMetadata, is_smoke_test, recover_metadata, select_metadata
from xnli_tta.options import CommaList, split_list

log = logging.getLogger(__name__)

DEFAULT_DIRECTORY = Path("checkpoints")
SETTINGS_FILE = "xnli_tta.json"
ENCODER_DIRECTORY = "encoder"  # the subdirectory for a model with a custom head
HEAD_FILE = "head.safetensors"
BUILT_IN_HEAD_NAME = "stock"  # the name of the cls head in SETTINGS_FILE
DEFAULT_POSITION_COUNT = 512
POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_encoder_position_embeddings")
MAX_UNBOUNDED_POSITIONS = 4096  # for a model with no length limit, as attention memory is quadratic
SINGLE_LABEL_PROBLEM_TYPE = "single_label_classification"
CKPT_ERROR_HINT = "Use the model/ directory of the same fit, or run fit again with --overwrite."
# Published checkpoints, by a pattern of their hub name or cache path, and the XNLI splits that they were trained on.
XNLI_TRAINING_SPLITS = {"*moritzlaurer*xnli*": ("validation",), "*joeddav*xnli*": ("validation", "test")}


@dataclass(frozen=True)
class Checkpoint(TrainingMetadata):
    """A model directory, a hub name or a .ckpt, and its classes in the order of its logits."""

    location: str
    classes: list[str]
    position_count: int  # the maximum input length, in tokens
    head: str = "cls"
    batch_norm: bool = False
    provenance: TrainingProvenance = field(default_factory=TrainingProvenance)
    problem_type: str = SINGLE_LABEL_PROBLEM_TYPE
    output_classes: list[str] | None = None  # the class of each logit, if several logits share one

    @property
    def is_ckpt(self) -> bool:
        return self.location.endswith(".ckpt")

    @property
    def is_on_hub(self) -> bool:
        return not Path(self.location).exists()

    @property
    def short_name(self) -> str:
        path = Path(self.location).absolute()
        return path.parent.name if path.name in ("model", "last.ckpt") else path.name

    def require_single_label(self) -> None:
        """Raise InputError if the head's outputs are not the logits of one softmax."""
        if len(self.classes) < 2:
            raise InputError(f"{self.location} has 1 output, but a classifier needs 2 or more. Run fit on it.")
        if self.problem_type != SINGLE_LABEL_PROBLEM_TYPE:
            raise InputError(
                f"{self.location} has the problem_type {self.problem_type}, and only single-label classifiers are "
                f"supported. Train one from it: fit --model.name {self.location}."
            )

    def rename_classes(self, labels: CommaList | None) -> Checkpoint:
        """Return a copy whose outputs are named `labels`. Outputs with the same name are merged into one class."""
        self.require_single_label()
        old_names = self.output_classes or self.classes
        if not (names := split_list(labels)):
            require_distinct_classes(self.classes, "The checkpoint")
            return self
        if len(names) != len(old_names):
            raise InputError(
                f"--checkpoint_labels has {len(names)} names, and the checkpoint has {len(old_names)} outputs. "
                "Pass one name for each output."
            )
        names_by_key: dict[str, str] = {}
        new_names = [names_by_key.setdefault(get_class_key(name), name) for name in names]
        classes = list(names_by_key.values())
        if len(classes) < 2:
            raise InputError(f"--checkpoint_labels must name at least two different classes, not only {classes[0]}.")
        class_shares = None
        if self.class_shares:
            class_shares = dict.fromkeys(classes, 0.0)
            for old_name, new_name in zip(old_names, new_names, strict=True):
                class_shares[new_name] += self.class_shares[old_name] / old_names.count(old_name)
        output_classes = new_names if len(classes) < len(new_names) else None
        return replace(self, classes=classes, output_classes=output_classes, class_shares=class_shares)


def find_newest_checkpoint() -> Path:
    """Return the fit directory that finished last, excluding smoke tests."""
    metrics_paths = sorted(
        DEFAULT_DIRECTORY.glob(f"*/{METRICS_FILE}"), key=lambda path: path.stat().st_mtime_ns, reverse=True
    )
    if not metrics_paths:
        raise InputError(f"No finished model found in {DEFAULT_DIRECTORY}/. Run fit first, or pass --checkpoint.")
    for path in metrics_paths:
        if not is_smoke_test(path.parent):
            log.info("Using the newest finished checkpoint, %s.", path.parent)
            return path.parent
        log.info("Skipping %s, which is a smoke test.", path.parent)
    raise InputError(
        f"{DEFAULT_DIRECTORY}/ contains only smoke tests. "
        f"Run a full fit, or pass --checkpoint {metrics_paths[0].parent}."
    )


def find_position_limit(config: Mapping[str, Any]) -> int:
    """Return the first positive value of POSITION_KEYS. An unbounded model omits them, or sets -1."""
    limits = [config[key] for key in POSITION_KEYS if isinstance(config.get(key), int) and config[key] > 0]
    return limits[0] if limits else MAX_UNBOUNDED_POSITIONS


def find_checkpoint(argument: str | Path) -> Checkpoint:
    """Resolve a fit directory, a model directory, a .ckpt file or a hub name."""
    path = Path(argument).expanduser()
    if (path / MANIFEST_FILE).is_file():
        path = _find_model_directory(path)
    if path.suffix == ".ckpt" and path.is_file():
        verify_ckpt(path)
        files = read_ckpt(path)["xnli_tta"]["files"]
        return read_checkpoint_metadata(str(path), partial(_read_ckpt_file, files))
    if path.is_dir():
        return read_checkpoint_metadata(str(path), partial(_read_directory_file, path))
    name = str(argument)
    is_hub_name = HUB_NAME.fullmatch(name if "/" in name else f"hub/{name}")
    if path.exists() or path.suffix == ".ckpt" or not is_hub_name:
        raise InputError(f"{name} is not a model directory, an existing .ckpt file or a hub name. Check the path.")
    snapshot_directory = fetch_snapshot(name, ["config.json", SETTINGS_FILE, *TrainingProvenance.FILES])
    return read_checkpoint_metadata(name, partial(_read_directory_file, snapshot_directory))


def _find_model_directory(fit_directory: Path) -> Path:
    metrics_path = fit_directory / METRICS_FILE
    if not metrics_path.is_file():
        raise InputError(
            f"{fit_directory} is not a finished fit. Run the same fit again to finish it, "
            f"or pass {fit_directory / 'model'} to use its current best model."
        )
    return fit_directory / read_json(metrics_path).get("model", "model")


def _read_directory_file(directory: Path, file_name: str) -> bytes | None:
    path = directory / file_name
    return path.read_bytes() if path.is_file() else None


def _read_ckpt_file(files: Mapping[str, torch.Tensor], file_name: str) -> bytes | None:
    return files[file_name].numpy().tobytes() if file_name in files else None


def read_checkpoint_metadata(location: str, read_file: Callable[[str], bytes | None]) -> Checkpoint:
    """Parse the checkpoint at `location`. `read_file` returns a file's content, or None if it is missing."""
    config_bytes = read_file("config.json") or read_file(f"{ENCODER_DIRECTORY}/config.json")
    if not config_bytes:
        raise InputError(f"{location} has no config.json. Pass a model directory or the output directory of a fit.")
    try:
        config = json.loads(config_bytes)
        settings = json.loads(read_file(SETTINGS_FILE) or "{}")
        provenance = TrainingProvenance.load(read_file)
    except ValueError as error:
        raise InputError(f"{location} has a corrupt file: {error}. Restore it, or run fit again.") from error
    if settings:
        check_version(settings, Path(location, SETTINGS_FILE))
    for pattern, splits in XNLI_TRAINING_SPLITS.items():
        if fnmatch(location.lower(), pattern):
            provenance = replace(provenance, xnli_splits=splits)
    names = config.get("id2label") or {index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    classes = [str(names[index]) for index in sorted(names, key=int)]
    head_name = settings.get("head", BUILT_IN_HEAD_NAME)
    problem_type = config.get("problem_type") or SINGLE_LABEL_PROBLEM_TYPE
    if settings:  # fit trains single-label heads only, even if the config inherited another problem_type
        problem_type = SINGLE_LABEL_PROBLEM_TYPE
    return Checkpoint(
        location,
        classes=classes,
        position_count=find_position_limit(config.get("text_config") or config),
        head="cls" if head_name == BUILT_IN_HEAD_NAME else head_name,
        batch_norm=settings.get("batch_norm", False),
        provenance=provenance,
        problem_type=problem_type,
        **_read_metadata(Path(location), settings, classes),
    )


def _read_metadata(path: Path, settings: dict[str, Any], classes: list[str]) -> dict[str, Any]:
    metadata = select_metadata(settings)
    if settings and not metadata and path.name in ("model", "last.ckpt"):
        metadata = recover_metadata(path.parent)
    if class_shares := metadata.get("class_shares"):
        # The shares are in logit order, which remains valid after id2label was edited in config.json.
        metadata["class_shares"] = dict(zip(classes, class_shares.values(), strict=False))
    return metadata


def verify_ckpt(path: Path) -> None:
    """Check the archive's CRCs, which `torch.load` does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            corrupt_name = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not a .ckpt file: {error}. {CKPT_ERROR_HINT}") from error
    if corrupt_name:
        raise InputError(f"{path} is corrupt: {corrupt_name} fails its checksum. {CKPT_ERROR_HINT}")


def read_ckpt(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(
            f"{path} is corrupt, or contains more than weights and plain values. {CKPT_ERROR_HINT}"
        ) from error
    if not isinstance(content, dict) or "xnli_tta" not in content:
        raise InputError(f"{path} was not written by xnli_tta fit. Pass a Hugging Face model directory instead.")
    check_version(content["xnli_tta"], path)
    return content
