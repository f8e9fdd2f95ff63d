"""Writing a classifier as a model directory, or as the metadata of a .ckpt."""

import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from xnli_tta.core.library_logging import silence_transformers
from xnli_tta.core.storage import add_format_version, write_atomically, write_json
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.model.checkpoints import BUILT_IN_HEAD_NAME, ENCODER_DIRECTORY, HEAD_FILE, SETTINGS_FILE
from xnli_tta.model.families import use_original_pad_id
from xnli_tta.model.heads import Head
from xnli_tta.model.metadata import TrainingMetadata


@dataclass(frozen=True)
class ModelWriter:
    model: Any
    tokenizer: Any
    head: Head | None
    classes: list[str]
    provenance: TrainingProvenance
    metadata: TrainingMetadata

    @silence_transformers()
    def write_directory(self, output_directory: Path, max_length: int) -> None:
        """Write the model to `output_directory`, and record `max_length` in SETTINGS_FILE.

        With a custom head, the encoder is saved in a subdirectory, so transformers cannot load it without the head.
        """
        with (
            write_atomically(output_directory, SafetensorError) as staged_directory,
            use_original_pad_id(self.model.config),
        ):
            model_directory = staged_directory / ENCODER_DIRECTORY if self.head else staged_directory
            self.model.save_pretrained(model_directory)
            self.tokenizer.save_pretrained(model_directory)
            if self.head:
                head_weights = {name: tensor.cpu().clone() for name, tensor in self.head.state_dict().items()}
                save_file(head_weights, staged_directory / HEAD_FILE)
            self.provenance.save(staged_directory)
            write_json(staged_directory / SETTINGS_FILE, self._build_settings() | {"max_length": max_length})

    def serialize_metadata(self) -> dict[str, Any]:
        """Return every file except the weights as a byte tensor, which `torch.load(weights_only=True)` accepts."""
        with tempfile.TemporaryDirectory() as directory_name, use_original_pad_id(self.model.config):
            directory = Path(directory_name)
            self.model.config.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory)
            self.provenance.save(directory)
            write_json(directory / SETTINGS_FILE, self._build_settings())
            files = {
                path.name: torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
                for path in directory.iterdir()
                if path.is_file() and path.stat().st_size
            }
        return add_format_version({"files": files})

    def _build_settings(self) -> dict[str, Any]:
        """Return the content of xnli_tta.json."""
        settings: dict[str, Any] = {"head": BUILT_IN_HEAD_NAME}
        if self.head:
            settings = {"head": self.head.name, "batch_norm": self.head.batch_norm}
        settings["classes"] = self.classes
        settings["token_types"] = "token_type_ids" in self.tokenizer.model_input_names
        return settings | asdict(self.metadata)
