"""Reading a checkpoint's weights and tokenizer, with no pickle and no remote code."""

import gc
import logging
import pickle
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from xnli_tta.core.hub import fetch_weights
from xnli_tta.core.library_logging import silence_transformers
from xnli_tta.core.weights import require_safe_weights
from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import ENCODER_DIRECTORY, HEAD_FILE, Checkpoint, read_ckpt
from xnli_tta.model.families import get_vocabulary_size

log = logging.getLogger(__name__)

StateDict = dict[str, torch.Tensor]
MIN_WEIGHT_COUNT_FOR_GC = 20_000_000  # a garbage collection takes about half a second
_loaded_models: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class ModelParts:
    model: Any  # the architecture's sequence classifier
    tokenizer: Any
    missing_weights: set[str]  # the names that are absent from the checkpoint, or have another shape there
    head_weights: StateDict | None = None  # the weights of a custom head

    @property
    def missing_encoder_weights(self) -> set[str]:
        prefix = f"{self.model.base_model_prefix}."
        return {name for name in self.missing_weights if name.startswith(prefix) and ".pooler." not in name}

    def add_missing_embeddings(self) -> None:
        """Add embeddings for tokenizer tokens that are missing from the model's vocabulary."""
        vocabulary_size = get_vocabulary_size(self.model.config)
        token_count = len(self.tokenizer)
        if vocabulary_size and token_count > vocabulary_size:
            log.info("Adding embeddings for %d tokens that only the tokenizer has.", token_count - vocabulary_size)
            self.model.resize_token_embeddings(token_count, mean_resizing=False)

    def reset_built_in_head(self) -> None:
        """Reinitialise the linear layers outside the encoder."""
        encoder_modules = set(self.model.base_model.modules())
        for module in self.model.modules():
            if isinstance(module, nn.Linear) and module not in encoder_modules:
                module.reset_parameters()


def load_parts(checkpoint: Checkpoint, output_count: int | None = None) -> ModelParts:
    """Load the model, tokenizer and head weights of `checkpoint`. `output_count` resizes the built-in head."""
    if checkpoint.is_ckpt:
        return _load_ckpt(Path(checkpoint.location), output_count)
    if checkpoint.head == "cls":
        location = checkpoint.location
        if checkpoint.is_on_hub:
            location = str(fetch_weights(location))  # the files of --download_only, so offline loading is identical
        return load_directory(location, None, output_count)
    head_path = Path(checkpoint.location, HEAD_FILE)
    try:
        head_weights = load_file(head_path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the head {head_path}: {error}. Restore the file, or run fit again.") from error
    parts = load_directory(str(Path(checkpoint.location, ENCODER_DIRECTORY)), None, output_count)
    return replace(parts, head_weights=head_weights)


def _load_ckpt(path: Path, output_count: int | None) -> ModelParts:
    content = read_ckpt(path)
    state_dict = content["state_dict"]
    with tempfile.TemporaryDirectory() as directory:
        for name, byte_tensor in content["xnli_tta"]["files"].items():
            Path(directory, Path(name).name).write_bytes(byte_tensor.numpy().tobytes())
        parts = load_directory(directory, _select_weights(state_dict, "classifier.model."), output_count)
    return replace(parts, head_weights=_select_weights(state_dict, "classifier.head."))


def _select_weights(state_dict: StateDict, prefix: str) -> StateDict:
    """Return the entries whose keys start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}


@silence_transformers()
def load_directory(location: str, weights: StateDict | None, output_count: int | None) -> ModelParts:
    """Load the model in the directory `location`. `weights` replaces its weights file."""
    # A Trainer and its module form a reference cycle, so only a garbage collection frees a finished job's model.
    if sum(model.num_parameters() for model in list(_loaded_models)) > MIN_WEIGHT_COUNT_FOR_GC:
        gc.collect()
    require_safe_weights(Path(location))
    try:
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        config.num_labels = output_count or config.num_labels
        if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise ValueError(f"transformers has no sequence classifier for {config.model_type} models")
        model_class: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        model, loading_info = model_class.from_pretrained(
            None if weights else location,
            config=config,
            state_dict=weights,
            dtype=torch.float32,  # a checkpoint may store float16, which is slow on a CPU and too imprecise to train in
            output_loading_info=True,
            ignore_mismatched_sizes=bool(output_count),
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except (pickle.UnpicklingError, EOFError) as error:  # torch's message recommends unsafe loading
        raise InputError(
            f"The .bin file of {location} is corrupt, or contains more than weights. "
            "Use a copy of the model that has model.safetensors."
        ) from error
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the model {location}: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers' default if the files are absent
        raise InputError(f"{location} has no tokenizer files. Save the tokenizer in the model's directory.")
    _loaded_models.add(model)
    mismatched_names = [name for name, *_ in loading_info["mismatched_keys"]]
    return ModelParts(model, tokenizer, {*loading_info["missing_keys"], *mismatched_names})
