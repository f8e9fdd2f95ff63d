"""A Hugging Face encoder with a head, its tokenizer and named classes."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor, nn

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.labels import get_class_key
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.data.text import Text
from xnli_tta.errors import InputError
from xnli_tta.model import families
from xnli_tta.model.checkpoints import SINGLE_LABEL_PROBLEM_TYPE, Checkpoint, find_checkpoint
from xnli_tta.model.encoder import Layer, build_layers, compute_hidden_states, has_fast_path
from xnli_tta.model.heads import BUILT_IN_HEADS, Head, compute_masked_mean
from xnli_tta.model.loading import ModelParts, load_parts
from xnli_tta.model.metadata import TrainingMetadata, select_metadata
from xnli_tta.model.projections import ProjectionFactory, build_trainable_projection
from xnli_tta.model.saving import ModelWriter
from xnli_tta.model.tokenization import TextEncoder
from xnli_tta.model.tokens import Inputs, Tokens
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

log = logging.getLogger(__name__)


class Classifier(nn.Module):
    """A text classifier. `model` is a Hugging Face sequence classifier, or its encoder with a custom `head`."""

    merge_mask: Tensor | None  # [classes, outputs]: 0 where an output belongs to a class, and -inf elsewhere

    def __init__(self, model: Any, tokenizer: Any, head: Head | None = None) -> None:
        super().__init__()
        self.model = model.base_model if head else model
        self.tokenizer = tokenizer
        self.text_encoder = TextEncoder(tokenizer)
        self.head = head
        self.task = SINGLE_LABEL_TASK
        self.provenance = TrainingProvenance()
        self.metadata = TrainingMetadata()
        self.frozen_layers: list[Layer] = []
        self.max_length = min(families.count_positions(model), tokenizer.model_max_length)
        self.vocabulary_size = families.get_vocabulary_size(model.config)
        self.token_type_count = getattr(model.config, "type_vocab_size", None)
        if self.vocabulary_size and self.text_encoder.pad_id >= self.vocabulary_size:
            self.text_encoder.pad_id = 0  # the tokenizer's pad token was added later, and has no embedding
        # If False, no padding reaches the model, and a batch is fastest when its rows have one length.
        self.supports_padding = families.is_padding_safe(model.config, self.text_encoder.pad_id)
        families.allow_batches(model.config)
        self.register_buffer("merge_mask", _build_merge_mask(self.output_classes), persistent=False)
        if head and getattr(self.model, "pooler", None):
            self.model.pooler.requires_grad_(False)  # DDP requires a gradient for every trainable weight

    @classmethod
    def load(cls, checkpoint: Checkpoint | str | Path) -> Classifier:
        """Load a trained classifier."""
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = find_checkpoint(checkpoint)
        checkpoint.require_single_label()
        parts = load_parts(checkpoint)
        missing_weights = parts.missing_encoder_weights if parts.head_weights else parts.missing_weights
        if missing_weights:
            raise InputError(
                f"{checkpoint.location} is no trained classifier: the weight {min(missing_weights)} is missing. "
                f"Train it with fit --model.name {checkpoint.location}."
            )
        output_classes = checkpoint.output_classes or checkpoint.classes
        classifier = cls._from_parts(checkpoint, parts, output_classes, checkpoint.head, checkpoint.batch_norm)
        classifier.metadata = TrainingMetadata(**select_metadata(vars(checkpoint)))
        return classifier

    @classmethod
    def for_training(
        cls, checkpoint: Checkpoint | str | Path, classes: Sequence[str], head: str = "cls", batch_norm: bool = False
    ) -> Classifier:
        """Load an encoder to fine-tune. A head of the same type for the same classes is reused, in its class order."""
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = find_checkpoint(checkpoint)
        parts = load_parts(checkpoint, len(classes))
        if missing_weights := parts.missing_encoder_weights:
            raise InputError(
                f"{checkpoint.location} is missing {len(missing_weights)} of its encoder's weights, such as "
                f"{min(missing_weights)}. Pass a complete model as --model.name."
            )
        parts.add_missing_embeddings()
        names_by_key = {get_class_key(name): name for name in classes}
        checkpoint_keys = [get_class_key(name) for name in checkpoint.classes]
        has_same_head = head == checkpoint.head and batch_norm == checkpoint.batch_norm
        if has_same_head and sorted(checkpoint_keys) == sorted(names_by_key):
            return cls._from_parts(checkpoint, parts, [names_by_key[key] for key in checkpoint_keys], head, batch_norm)
        is_bare_encoder = parts.missing_weights and checkpoint_keys[0].startswith("label_")
        if not is_bare_encoder:
            class_list = ", ".join(checkpoint.classes)
            log.info(
                "%s has a %s head for %s: initialising a new head.", checkpoint.location, checkpoint.head, class_list
            )
            parts.reset_built_in_head()
        return cls._from_parts(checkpoint, replace(parts, head_weights=None), classes, head, batch_norm)

    @classmethod
    def _from_parts(
        cls, checkpoint: Checkpoint, parts: ModelParts, classes: Sequence[str], head_name: str, batch_norm: bool
    ) -> Classifier:
        head = None
        if head_name != "cls":
            head = Head(head_name, parts.model.config.get_text_config().hidden_size, len(classes), batch_norm)
            if parts.head_weights:
                head.load_state_dict(parts.head_weights)
        set_class_names(parts.model.config, classes)
        classifier = cls(parts.model, parts.tokenizer, head).eval()
        classifier.provenance = checkpoint.provenance
        return classifier

    @property
    def output_classes(self) -> list[str]:
        """Return the class name of each head output. Several outputs may share a class."""
        return [name for _, name in sorted(self.model.config.id2label.items())]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.output_classes))

    def get_length_limit(self, max_length: int | None = None) -> int:
        """Return the smaller of `max_length` and the model's own limit, in tokens."""
        return min(self.max_length, max_length or self.max_length)

    def tokenize_texts(self, texts: pa.Table | Sequence[Text], max_length: int | None = None) -> Tokens:
        """Tokenize a table of one or two string columns, or tuples of one or two strings. Thread-safe."""
        tokens = self.text_encoder.encode_texts(texts, self.get_length_limit(max_length))
        families.require_embeddings(tokens, self.tokenizer, self.vocabulary_size, self.token_type_count)
        return tokens

    def forward(self, inputs: Inputs) -> Tensor:
        if self.head is None and not has_fast_path(self.model):
            return self._merge_logits(self._run_transformers(self.model, inputs, "logits"))
        return self.classify_states(*self.encode_inputs(inputs))

    def encode_inputs(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the encoder states that the head reads, [batch, length or 1, width], and their mask."""
        if has_fast_path(self.model):
            layers = self.frozen_layers or build_layers(self.model, build_trainable_projection)
            states = compute_hidden_states(self.model, layers, inputs, first_only=self.head is None)
        else:
            states = self._run_transformers(self.model.base_model, inputs, "last_hidden_state")
        mask = inputs["attention_mask"].bool()
        if self.head is None:
            return states[:, :1], mask[:, :1]
        if self.head.name == "mean":
            return compute_masked_mean(states, mask)[:, None], mask[:, :1]
        return states, mask

    def classify_states(self, states: Tensor, mask: Tensor) -> Tensor:
        if self.head:
            return self._merge_logits(self.head(states, mask))
        apply_head = BUILT_IN_HEADS[self.model.config.model_type]
        return self._merge_logits(apply_head(self.model, states))

    def _run_transformers(self, model: Any, inputs: Inputs, output_name: str) -> Tensor:
        run_model = partial(families.run_transformers, model, output_name=output_name)
        return run_model(inputs) if self.supports_padding else families.run_unpadded(run_model, inputs)

    def _merge_logits(self, logits: Tensor) -> Tensor:
        """Map [batch, outputs] to [batch, classes]. A class's probability is the sum of its outputs'."""
        return logits if self.merge_mask is None else (logits[:, None] + self.merge_mask).logsumexp(-1)

    def create_inference_copy(self, build_projection: ProjectionFactory) -> Classifier:
        """Return a copy in eval mode that shares the weights, with encoder projections from `build_projection`."""
        shared_objects = (*self.parameters(), *self.buffers(), self.tokenizer, self.text_encoder, self.provenance)
        memo = {id(shared_object): shared_object for shared_object in shared_objects}
        inference_copy = copy.deepcopy(self, memo).eval()
        if has_fast_path(inference_copy.model):
            inference_copy.frozen_layers = build_layers(inference_copy.model, build_projection)
        else:
            for module in inference_copy.model.base_model.modules():
                if type(module) is nn.Linear:
                    module.forward = build_projection([module], False)  # type: ignore[method-assign, assignment]
        return inference_copy

    def record_training_data(self, examples: pd.DataFrame, labels: np.ndarray) -> None:
        """Record the rows' hashes, input kind and class shares. `labels` are indices into `classes`."""
        self.provenance |= TrainingProvenance.from_examples(examples)
        shares = np.bincount(labels, minlength=len(self.classes)) / len(labels)
        self.metadata = replace(
            self.metadata,
            class_shares=dict(zip(self.classes, shares.tolist(), strict=True)),
            input_kind="pair" if len(get_text_columns(examples.columns)) == 2 else "single",
        )

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate

    def drop_token_types(self) -> None:
        """Stop producing token_type_ids. The saved tokenizer stores this setting, so transformers omits them too."""
        input_names = [name for name in self.tokenizer.model_input_names if name != "token_type_ids"]
        self.tokenizer.model_input_names = input_names
        self.tokenizer.init_kwargs["model_input_names"] = input_names

    def count_linear_weights(self) -> int:
        """Return the number of weights that each token is multiplied by, to which the scoring cost is proportional."""
        weight_count = sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Linear))
        if self.model.config.model_type == "albert":  # all layers share one set of weights
            return weight_count * self.model.config.num_hidden_layers
        return weight_count

    def compute_fingerprint(self, include_head: bool = True) -> str:
        """Return a hash of the weights and the vocabulary. Set `include_head` to False for a random head."""
        if include_head:
            weights = sorted(self.model.state_dict().items())
            if self.head:
                weights += sorted(self.head.state_dict().items())
        else:
            encoder_weights = sorted(self.model.base_model.state_dict().items())
            weights = [(name, tensor) for name, tensor in encoder_weights if "pooler." not in name]
        buffers = (tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data for _, tensor in weights)
        values = [compute_fingerprint(buffers), sorted(self.tokenizer.get_vocab().items())]
        if include_head and self.merge_mask is not None:
            values.append(self.merge_mask.argmax(0).tolist())
        return compute_fingerprint(values)

    def export_model(self, output_directory: Path, max_length: int) -> None:
        """Write a model directory. With the `cls` head, transformers can load it directly."""
        self._create_writer().write_directory(output_directory, max_length)

    def serialize_metadata(self) -> dict[str, Any]:
        """Return the metadata that a .ckpt stores in addition to the weights."""
        return self._create_writer().serialize_metadata()

    def _create_writer(self) -> ModelWriter:
        return ModelWriter(self.model, self.tokenizer, self.head, self.classes, self.provenance, self.metadata)


def set_class_names(config: Any, classes: Sequence[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    config.problem_type = SINGLE_LABEL_PROBLEM_TYPE


def _build_merge_mask(output_classes: list[str]) -> Tensor | None:
    class_indices, classes = pd.factorize(np.array(output_classes))
    if len(classes) == len(output_classes):
        return None
    return torch.eye(len(classes))[:, class_indices].log()
