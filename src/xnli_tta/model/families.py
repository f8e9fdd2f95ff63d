"""Running any of transformers' model families so that a row's output is independent of its batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import POSITION_KEYS, find_position_limit
from xnli_tta.model.heads import BUILT_IN_HEADS
from xnli_tta.model.tokens import Inputs, Tokens

# These families read the first token and apply the attention mask, for any padding id. Others may read the
# last position, search the ids for the padding, or ignore the mask.
MASKED_FAMILIES = {
    *BUILT_IN_HEADS,
    "camembert",
    "deberta",
    "electra",
    "modernbert",
    "mpnet",
    "rembert",
    "xlm-roberta-xl",
}
# These families are causal, and read the last token that is not the config's pad_token_id.
CAUSAL_FAMILIES = {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"}
NO_PAD_ID = -1  # matches no token


def is_padding_safe(config: Any, pad_id: int) -> bool:
    """Return True if right padding with `pad_id` leaves every row's output unchanged."""
    if config.model_type in CAUSAL_FAMILIES:
        return config.pad_token_id == pad_id
    return config.model_type in MASKED_FAMILIES


def allow_batches(config: Any) -> None:
    """Set a missing pad_token_id to NO_PAD_ID, as decoders reject even an unpadded batch without one."""
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", 0) is None:
        text_config.pad_token_id = NO_PAD_ID


@contextmanager
def use_original_pad_id(config: Any) -> Iterator[None]:
    """Undo `allow_batches` while `config` is saved."""
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) == NO_PAD_ID:
        text_config.pad_token_id = None
    try:
        yield
    finally:
        allow_batches(config)


def get_vocabulary_size(config: Any) -> int | None:
    """Return `vocab_size`, or None for a model that hashes characters and therefore accepts any id."""
    return getattr(config.get_text_config(), "vocab_size", None)


def count_positions(model: Any) -> int:
    """Return the maximum input length of `model`, in tokens."""
    config = model.config.get_text_config()
    position_count = find_position_limit({key: getattr(config, key, None) for key in POSITION_KEYS})
    embedding_table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (
        padding_index := getattr(embedding_table, "padding_idx", None)
    ) is not None:  # RoBERTa's positions start after it
        return position_count - padding_index - 1
    return position_count


def require_embeddings(tokens: Tokens, tokenizer: Any, vocabulary_size: int | None, type_count: int | None) -> None:
    """Raise InputError if `tokens` has an id of at least `vocabulary_size` or a type of at least `type_count`."""
    token_id = int(tokens.columns["input_ids"].max(initial=0))
    if vocabulary_size and token_id >= vocabulary_size:
        raise InputError(
            f"A text has the token {tokenizer.convert_ids_to_tokens(token_id)!r} (id {token_id}), but the model has "
            f"embeddings for only {vocabulary_size:,} tokens. Save the tokenizer that the model was trained with "
            "in its directory, or run fit, which adds the missing embeddings."
        )
    if type_count and "token_type_ids" in tokens.columns:
        type_id = int(tokens.columns["token_type_ids"].max(initial=0))
        if type_id >= type_count:
            raise InputError(
                f"The tokenizer returns the token type {type_id}, but the model's type_vocab_size is {type_count}. "
                "Use single texts, or run fit with --model.token_types false."
            )


def run_transformers(model: Any, inputs: Inputs, output_name: str) -> Tensor:
    """Return `logits` or `last_hidden_state` from transformers' own forward pass."""
    shape = list(inputs["input_ids"].shape)
    hint = "Choose a text-only model." if output_name == "logits" else "Use --model.head cls."
    try:
        output = getattr(model(**inputs), output_name)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the families' errors share no base class
        raise InputError(
            f"transformers cannot run {type(model).__name__} on {', '.join(inputs)} of shape {shape}: {error!r}. "
            + hint
        ) from error
    if output.ndim == 3 and output.shape[1] != shape[1]:
        raise InputError(f"{type(model).__name__} returns {output.shape[1]} states for {shape[1]} tokens. {hint}")
    return output


def run_unpadded(function: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
    """Apply `function` to the rows of each length, without their padding.

    `function` returns logits [rows, classes], or token states [rows, length, width], which are padded again with zeros.
    """
    lengths = inputs["attention_mask"].sum(1)
    padded_length = inputs["attention_mask"].shape[1]
    outputs = []
    for length in lengths.unique().tolist():
        output = function({name: tensor[lengths == length, :length] for name, tensor in inputs.items()})
        outputs.append(F.pad(output, (0, 0, 0, padded_length - length)) if output.ndim == 3 else output)
    return torch.cat(outputs)[lengths.argsort(stable=True).argsort()]
