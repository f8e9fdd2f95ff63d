"""The CPU translation engine, which maps source tokens to hypotheses with CTranslate2."""

import difflib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from filelock import FileLock

from xnli_tta.core.devices import describe_device
from xnli_tta.core.library_logging import silence_transformers
from xnli_tta.core.storage import compute_fingerprint, get_cache_directory, write_atomically
from xnli_tta.errors import InputError
from xnli_tta.translation.model_info import TranslationModelInfo
from xnli_tta.translation.torch_engine import Sentence, TorchEngine, load_model

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
VALIDATION_SENTENCE_COUNT = 6
VALIDATION_TOKEN_COUNT = 16
MIN_AGREEMENT = 0.5  # quantizing to int8 changes a few tokens; an incorrect conversion changes nearly all
BATCH_SIZE = 16  # in sentences; limits the memory usage of beam search


def choose_compute_type() -> str:
    """Return int8, except on x86 without VNNI, where its accumulators overflow."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities["architecture"] != "x86_64" or capabilities["avx512_vnni"] or capabilities["avx_vnni"]:
        return "int8"
    return "float32"


class CTranslate2Engine:
    name = "CTranslate2"

    def __init__(self, directory: Path) -> None:
        compute_type = choose_compute_type()
        thread_count = torch.get_num_threads()
        weight_count = (directory / "model.bin").stat().st_size  # stored as int8
        self.size = weight_count * getattr(torch, compute_type).itemsize  # in bytes
        self.description = f"{describe_device(CPU)} in {compute_type}, with {self.name}"
        # Decoding is a sequence of small operations, so inter-batch parallelism is faster than intra-op parallelism.
        self.translator = ctranslate2.Translator(
            str(directory), compute_type=compute_type, inter_threads=thread_count, intra_threads=1
        )
        torch.set_num_threads(thread_count)  # CTranslate2 has changed the OpenMP thread count, which torch shares

    def translate_tokens(
        self, batch: Sequence[Sentence], forced_tokens: Sentence, beam_count: int, max_output_length: int
    ) -> list[list[Sentence]]:
        results = self.translator.translate_batch(
            batch,
            target_prefix=[forced_tokens] * len(batch) if forced_tokens else None,
            max_batch_size=BATCH_SIZE,
            beam_size=beam_count,
            num_hypotheses=beam_count,
            max_input_length=0,  # the defaults of both limits truncate silently
            max_decoding_length=max_output_length + len(forced_tokens),
            return_end_token=True,
        )
        return [[hypothesis[len(forced_tokens) :] for hypothesis in result.hypotheses] for result in results]


class LanguageTokenConverter(TransformersConverter):
    def load_tokenizer(self, *arguments: Any, **options: Any) -> Any:
        """Add M2M100's language tokens, which its tokenizer omits from `get_vocab`, to the converted vocabulary."""
        tokenizer = super().load_tokenizer(*arguments, **options)
        vocabulary = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
        tokenizer.get_vocab = lambda: vocabulary
        return tokenizer


def load_engine(
    model_info: TranslationModelInfo, tokenizer: Any, sample: Sequence[Sentence], forced_tokens: Sentence
) -> CTranslate2Engine | TorchEngine:
    """Return a CTranslate2Engine if it loads and agrees with the source model on `sample`, or else a TorchEngine."""
    key = compute_fingerprint([model_info.revision, ctranslate2.__version__, transformers.__version__])
    directory = get_cache_directory() / "engines" / key
    try:
        if not directory.exists():
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{directory}.lock"):
                if not directory.exists():
                    convert_model(model_info, tokenizer, directory, sample[-VALIDATION_SENTENCE_COUNT:], forced_tokens)
        return CTranslate2Engine(directory)
    except (InputError, OSError, RuntimeError, ValueError, AttributeError, KeyError, NotImplementedError) as error:
        model = load_model(model_info, CPU)  # raises if the weights themselves are invalid
        log.warning("CTranslate2 cannot run %s (%s). Using torch, which is slower.", model_info.name, error)
        return TorchEngine(model, tokenizer)


@silence_transformers()
def convert_model(
    model_info: TranslationModelInfo,
    tokenizer: Any,
    directory: Path,
    sample: Sequence[Sentence],
    forced_tokens: Sentence,
) -> None:
    log.info("Converting %s for CTranslate2. The result is cached.", model_info.name)
    source_engine = TorchEngine(load_model(model_info, CPU), tokenizer)
    expected_hypotheses = source_engine.translate_tokens(sample, forced_tokens, 1, VALIDATION_TOKEN_COUNT)
    del source_engine  # frees its weights before the converter loads its own copy
    with write_atomically(directory) as staged_directory:
        converter = LanguageTokenConverter(str(model_info.fetch_weights_directory()))
        converter.convert(str(staged_directory), quantization="int8")
        actual_hypotheses = CTranslate2Engine(staged_directory).translate_tokens(
            sample, forced_tokens, 1, VALIDATION_TOKEN_COUNT
        )
        similarities = [
            difflib.SequenceMatcher(None, expected_tokens, actual_tokens).ratio()
            for [expected_tokens], [actual_tokens] in zip(expected_hypotheses, actual_hypotheses, strict=True)
        ]
        agreement = sum(similarities) / len(sample)
        if agreement < MIN_AGREEMENT:
            raise ValueError(f"the converted model agrees with the source model on only {agreement:.0%} of tokens")
