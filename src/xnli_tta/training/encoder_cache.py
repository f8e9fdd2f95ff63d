"""Caching a frozen encoder's output, so that each example is encoded once."""

import os
import tempfile
from functools import partial

import torch
import xxhash
from torch import Tensor, nn

from xnli_tta.model.classifier import Classifier
from xnli_tta.model.projections import build_frozen_projection
from xnli_tta.model.tokens import Inputs
from xnli_tta.model.variants import PrecisionVariant


class EncoderOutputCache:
    """A frozen encoder's output for each distinct token sequence, in a temporary file. Shared by folds."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  # closed in __del__
        self.byte_ranges: dict[int, tuple[int, int]] = {}  # offset and size, by the hash of the token ids
        self.frozen_variant: PrecisionVariant | None = None

    def __del__(self) -> None:
        self.file.close()

    def encode_inputs(self, classifier: Classifier, inputs: Inputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the result of `classifier.encode_inputs(inputs)`, computed and stored in `dtype`."""
        keys = _hash_rows(inputs)
        missing_row_indices = {key: row_index for row_index, key in enumerate(keys) if key not in self.byte_ranges}
        if missing_row_indices:
            self._store_states(classifier, inputs, missing_row_indices, dtype)
        hidden_size = classifier.model.config.hidden_size
        row_states = [self._read_states(key, dtype).view(-1, hidden_size) for key in keys]
        states = nn.utils.rnn.pad_sequence(row_states, batch_first=True)
        lengths = torch.tensor(list(map(len, row_states)))
        mask = torch.arange(states.shape[1]) < lengths[:, None]
        device = inputs["input_ids"].device
        return states.to(device).float(), mask.to(device)

    def release_model(self) -> None:
        """Drop the reference to the classifier's weights. The cached outputs are retained."""
        self.frozen_variant = None

    def _store_states(
        self, classifier: Classifier, inputs: Inputs, indices_by_key: dict[int, int], dtype: torch.dtype
    ) -> None:
        """Encode and cache the rows of `inputs` in `indices_by_key`, which maps cache keys to row indices."""
        if self.frozen_variant is None:
            inference_copy = classifier.create_inference_copy(partial(build_frozen_projection, dtype=dtype))
            self.frozen_variant = PrecisionVariant(inference_copy, dtype)
        row_indices = list(indices_by_key.values())
        selected_inputs = {name: tensor[row_indices] for name, tensor in inputs.items()}
        with torch.no_grad(), self.frozen_variant.use_precision():
            states, masks = self.frozen_variant.classifier.encode_inputs(selected_inputs)
        for key, row_states, mask in zip(indices_by_key, states, masks, strict=True):
            content = row_states[mask].to(dtype).cpu().view(torch.uint8).numpy()
            offset = self.file.seek(0, os.SEEK_END)
            byte_count = self.file.write(content.data)
            self.byte_ranges[key] = (offset, byte_count)

    def _read_states(self, key: int, dtype: torch.dtype) -> Tensor:
        offset, byte_count = self.byte_ranges[key]
        self.file.seek(offset)
        return torch.frombuffer(bytearray(self.file.read(byte_count)), dtype=dtype)


def _hash_rows(inputs: Inputs) -> list[int]:
    """Return a hash of each row's token ids, without its padding."""
    token_ids = inputs["input_ids"].cpu().numpy()
    masks = inputs["attention_mask"].bool().cpu().numpy()
    return [xxhash.xxh3_128_intdigest(row[mask].tobytes()) for row, mask in zip(token_ids, masks, strict=True)]
