"""The GPU translation engine, which maps source tokens to hypotheses with torch."""

import logging
from collections.abc import Sequence
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from xnli_tta.core.devices import describe_device, disable_cudnn_attention, format_dtype, has_native_bfloat16
from xnli_tta.core.library_logging import silence_transformers
from xnli_tta.errors import InputError
from xnli_tta.translation.beam_search import SearchOptions, search_beams
from xnli_tta.translation.model_info import TranslationModelInfo

log = logging.getLogger(__name__)

Sentence = list[str]  # tokens
CPU_TOKEN_BUDGET = 2048  # source tokens in a batch, counted once for each beam
GPU_BYTES_PER_TOKEN = 2**18


def choose_dtype(config: Any, device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    if has_native_bfloat16("cuda"):
        return torch.bfloat16
    return torch.float32 if "t5" in config.model_type else torch.float16  # T5's activations overflow float16


@silence_transformers()
def load_model(model_info: TranslationModelInfo, device: torch.device) -> Any:
    try:
        directory = model_info.fetch_weights_directory()
        dtype = choose_dtype(transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False), device)
        model, loading_info = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            directory, dtype=dtype, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError, UnpicklingError) as error:
        raise InputError(f"Cannot load the translation model {model_info.name}: {error}") from error
    if missing_keys := loading_info["missing_keys"]:
        raise InputError(f"The checkpoint {model_info.name} is missing weights, such as {min(missing_keys)}.")
    return model.to(device)


class TorchEngine:
    name = "torch"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.size = sum(weight.nbytes for weight in model.parameters())
        self.description = f"{describe_device(model.device)} in {format_dtype(model.dtype)}, with {self.name}"
        self.token_budget = CPU_TOKEN_BUDGET
        if model.device.type == "cuda":
            self.token_budget = torch.cuda.get_device_properties(model.device).total_memory // GPU_BYTES_PER_TOKEN
        # Lookup tables, because per-token tokenizer calls are slower than beam search on a GPU.
        self.token_ids: dict[str, int] = {}
        self.tokens = np.full(model.get_output_embeddings().out_features, None, dtype=object)

    def translate_tokens(
        self, batch: Sequence[Sentence], forced_tokens: Sentence, beam_count: int, max_output_length: int
    ) -> list[list[Sentence]]:
        """Return each sentence's hypotheses, best first. A finished hypothesis ends with the end token."""
        prefix = [self.model.config.decoder_start_token_id, *self.tokenizer.convert_tokens_to_ids(forced_tokens)]
        options = SearchOptions(
            prefix, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, beam_count, max_output_length
        )
        sorted_indices = sorted(range(len(batch)), key=lambda index: -len(batch[index]))
        hypotheses: dict[int, list[Sentence]] = {}
        while remaining_indices := sorted_indices[len(hypotheses) :]:
            # Each row's logits use about as much memory as the key-value cache of 32 tokens.
            tokens_per_sentence = beam_count * (len(batch[remaining_indices[0]]) + 32)
            indices = remaining_indices[: max(1, self.token_budget // tokens_per_sentence)]
            try:
                results = self.search_batch([batch[index] for index in indices], options)
            except torch.OutOfMemoryError as error:
                if len(indices) == 1:
                    raise InputError(
                        f"{self.model.device} has too little memory to translate one sentence with {beam_count} beams. "
                        "Lower --mt.beams or --mt.memory_gb."
                    ) from error
                self.token_budget = len(indices) // 2 * tokens_per_sentence
                log.info("Out of memory. Reducing the batch size to %s sentences.", f"{len(indices) // 2:,}")
            else:
                hypotheses.update(zip(indices, results, strict=True))
        return [hypotheses[index] for index in range(len(batch))]

    def search_batch(self, batch: Sequence[Sentence], options: SearchOptions) -> list[list[Sentence]]:
        lengths = np.array(list(map(len, batch)))
        attention_mask = np.arange(lengths.max()) < lengths[:, None]
        input_ids = np.full(attention_mask.shape, options.pad_id)
        input_ids[attention_mask] = self.encode_tokens([token for sentence in batch for token in sentence])
        device = self.model.device
        with torch.autocast(device.type, enabled=False), disable_cudnn_attention(device):
            inputs = torch.from_numpy(input_ids).to(device), torch.from_numpy(attention_mask).to(device).long()
            output_ids = search_beams(self.model, *inputs, options).flatten(0, 1).cpu().numpy()
        is_token = output_ids != options.pad_id
        tokens = self.decode_ids(output_ids[is_token])
        end_offsets = np.cumsum(is_token.sum(axis=1)).tolist()
        hypotheses = [tokens[start:end] for start, end in zip([0, *end_offsets], end_offsets, strict=False)]
        return [
            hypotheses[start : start + options.beam_count] for start in range(0, len(end_offsets), options.beam_count)
        ]

    def encode_tokens(self, tokens: Sequence[str]) -> list[int]:
        new_tokens = list(set(tokens).difference(self.token_ids))
        self.token_ids.update(zip(new_tokens, self.tokenizer.convert_tokens_to_ids(new_tokens), strict=True))
        return list(map(self.token_ids.__getitem__, tokens))

    def decode_ids(self, token_ids: np.ndarray) -> list[str]:
        new_ids = [token_id for token_id in np.unique(token_ids).tolist() if self.tokens[token_id] is None]
        self.tokens[new_ids] = self.tokenizer.convert_ids_to_tokens(new_ids)
        return self.tokens[token_ids].tolist()
