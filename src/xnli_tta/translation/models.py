"""Loaded translation models, which generate hypotheses for sentences, and an LRU pool with a memory budget."""

import logging
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from xnli_tta.data.text import build_token_escaper
from xnli_tta.errors import InputError
from xnli_tta.translation.checks import TranslationOutput
from xnli_tta.translation.model_info import Prompt, TranslationModelInfo
from xnli_tta.translation.torch_engine import Sentence, TorchEngine, load_model
lazy from xnli_tta.translation import ctranslate2_engine  # used only on a CPU; a GPU machine may not have CTranslate2

log = logging.getLogger(__name__)

MAX_TOKENS = 500  # Marian has 512 positions
ASCII_PUNCTUATION = str.maketrans({"‘": "'", "’": "'", "–": "-", "—": "-", "。": "."} | dict.fromkeys("“”„«»", '"'))


def get_output_limit(source_length: int) -> int:
    """Return the maximum number of output tokens for `source_length` input tokens."""
    return min(MAX_TOKENS, 3 * source_length + 16)


class TranslationModel:
    def __init__(self, model_info: TranslationModelInfo, device: str) -> None:
        self.model_info = model_info
        self.device = torch.device(device)
        self.tokenizer = _load_tokenizer(model_info)
        self.engine: ctranslate2_engine.CTranslate2Engine | TorchEngine | None = None
        self.unknown_flags: dict[str, bool] = {}  # by token
        # Marian parses any text that starts with ">>" and later contains "<<" as a language token.
        control_tokens = [*self.tokenizer.all_special_tokens, *model_info.language_tokens, ">>"]
        self.escape_special_tokens = build_token_escaper(control_tokens)

    @property
    def size_bytes(self) -> int:
        return self.engine.size if self.engine else 0

    def flag_unknown_tokens(self, tokens: Sequence[str]) -> list[bool]:
        if new_tokens := list(set(tokens).difference(self.unknown_flags)):
            unknown_id = self.tokenizer.unk_token_id
            token_ids = self.tokenizer.convert_tokens_to_ids(new_tokens)
            self.unknown_flags.update(zip(new_tokens, (token_id == unknown_id for token_id in token_ids), strict=True))
        return list(map(self.unknown_flags.__getitem__, tokens))

    def compute_unknown_share(self, text: str, tokens: Sentence) -> float:
        """Return the share of the characters of `text` in unknown tokens, as one such token may span many words."""
        unknown_flags = self.flag_unknown_tokens(tokens)
        if not any(unknown_flags):
            return 0.0
        vocabulary_tokens = (token for token, is_unknown in zip(tokens, unknown_flags, strict=True) if not is_unknown)
        covered_length = sum(len(token.strip("▁")) for token in vocabulary_tokens)
        return 1 - covered_length / len(text.replace(" ", ""))

    def tokenize_source(self, text: str) -> Sentence:
        tokens = self.tokenizer.tokenize(self.escape_special_tokens(text))
        if not any(self.flag_unknown_tokens(tokens)):
            return tokens
        replaced_text = "".join(map(self.replace_unknown_character, text))
        return self.tokenizer.tokenize(self.escape_special_tokens(replaced_text))

    def replace_unknown_character(self, character: str) -> str:
        """Return the ASCII form, if any, of an out-of-vocabulary character such as ñ in T5 or “ in NLLB."""
        if character.isascii() or not any(self.flag_unknown_tokens(self.tokenizer.tokenize(character))):
            return character
        decomposed_text = unicodedata.normalize("NFKD", character.translate(ASCII_PUNCTUATION))
        unaccented_text = "".join(code_point for code_point in decomposed_text if not unicodedata.combining(code_point))
        return unaccented_text if unaccented_text and unaccented_text.isascii() else character

    def load_engine(
        self, sample: Sequence[Sentence], forced_tokens: Sentence
    ) -> ctranslate2_engine.CTranslate2Engine | TorchEngine:
        """Return the engine. A GPU uses torch: CTranslate2 needs cuBLAS 12, which torch for CUDA 13 omits."""
        engine: ctranslate2_engine.CTranslate2Engine | TorchEngine
        if self.device.type == "cuda":
            engine = TorchEngine(load_model(self.model_info, self.device), self.tokenizer)
        else:
            engine = ctranslate2_engine.load_engine(self.model_info, self.tokenizer, sample, forced_tokens)
        log.info("Translating with %s on %s.", self.model_info.name, engine.description)
        return engine

    def translate_sentences(self, sentences: Sequence[str], prompt: Prompt, beam_count: int) -> list[TranslationOutput]:
        self._require_prompt_tokens(prompt)
        tokenizer = self.tokenizer
        end_token = tokenizer.eos_token
        forced_tokens = list(prompt.forced_tokens)
        prefix_tokens = [*prompt.prefix_tokens, *tokenizer.tokenize(prompt.prefix_text)]
        max_source_length = MAX_TOKENS - len(prefix_tokens)
        tokenized_sources = list(map(self.tokenize_source, sentences))
        batch = [[*prefix_tokens, *tokens[:max_source_length], end_token] for tokens in tokenized_sources]

        if self.engine is None:
            self.engine = self.load_engine(batch, forced_tokens)
        max_output_length = get_output_limit(max(map(len, tokenized_sources)))
        batch_hypotheses = self.engine.translate_tokens(batch, forced_tokens, beam_count, max_output_length)

        # Tokenizer properties are slow, so they are read once per batch.
        special_tokens = set(tokenizer.all_special_tokens)
        unknown_token = tokenizer.unk_token
        outputs = []
        for sentence, source_tokens, hypotheses in zip(sentences, tokenized_sources, batch_hypotheses, strict=True):
            is_source_truncated = len(source_tokens) > max_source_length
            source_unknown_share = self.compute_unknown_share(sentence, source_tokens)
            texts = []
            truncated_flags = []
            unknown_shares = []
            for hypothesis in hypotheses:
                text = tokenizer.convert_tokens_to_string(
                    [token for token in hypothesis if token not in special_tokens]
                )
                unknown_share = max(source_unknown_share, _compute_token_share(unknown_token, hypothesis))
                texts.append(" ".join(text.split()))
                truncated_flags.append(is_source_truncated or hypothesis[-1:] != [end_token])
                unknown_shares.append(round(unknown_share, 2))
            outputs.append(TranslationOutput(texts, truncated_flags, unknown_shares))
        return outputs

    def _require_prompt_tokens(self, prompt: Prompt) -> None:
        """Raise if a language token would be encoded as <unk>, which leaves the language unspecified."""
        language_tokens = prompt.prefix_tokens + prompt.forced_tokens
        if any(self.flag_unknown_tokens(language_tokens)):
            raise InputError(
                f"The tokenizer of {self.model_info.name} has no token {' or '.join(language_tokens)}. Choose another "
                "--translator, or set this pair's model with --mt.routes."
            )


def _load_tokenizer(model_info: TranslationModelInfo) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*sacremoses")  # recommended for a step that the tokenizer never runs
            return transformers.AutoTokenizer.from_pretrained(model_info.directory, trust_remote_code=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot load the tokenizer of {model_info.name}: {error}. Restore its files in {model_info.directory}, "
            "or choose another --translator."
        ) from error


def _compute_token_share(token: str, hypothesis: Sentence) -> float:
    """Return the share of `token` in `hypothesis`, excluding the end token and standalone word separators."""
    content_tokens = hypothesis[:-1]
    return content_tokens.count(token) / max(1, len(content_tokens) - content_tokens.count("▁"))


class ModelPool:
    """An LRU cache of loaded models. A model larger than `budget_bytes` evicts all others."""

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes = budget_bytes
        self.models: dict[str, TranslationModel] = {}  # least recently used first

    def translate_sentences(
        self, model_info: TranslationModelInfo, device: str, sentences: Sequence[str], prompt: Prompt, beam_count: int
    ) -> list[TranslationOutput]:
        model = self.models.pop(model_info.name, None) or TranslationModel(model_info, device)
        # The size of a model that is not loaded yet is estimated as that of the largest loaded model.
        largest_size = max((loaded_model.size_bytes for loaded_model in self.models.values()), default=0)
        self._evict_models(model.size_bytes or largest_size)
        outputs = model.translate_sentences(sentences, prompt, beam_count)
        self._evict_models(model.size_bytes)
        self.models[model_info.name] = model
        return outputs

    def _evict_models(self, required_bytes: int) -> None:
        while self.models:
            used_bytes = sum(model.size_bytes for model in self.models.values())
            if used_bytes + required_bytes <= self.budget_bytes:
                return
            del self.models[next(iter(self.models))]
