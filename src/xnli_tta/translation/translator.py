"""Translation of texts: split into sentences, read from or added to the cache, and checked."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.languages import EQUIVALENT_CODES
from xnli_tta.errors import InputError, TranslatorError
from xnli_tta.options import MtOptions
from xnli_tta.translation.cache import Cache
from xnli_tta.translation.checks import TranslationOutput, find_fault, has_letters
from xnli_tta.translation.messages import MESSAGE_REASONS
from xnli_tta.translation.non_translations import REPEATED_OUTPUT
from xnli_tta.translation.routes import Hop, Router
from xnli_tta.translation.sentences import join_sentences, split_sentences, truncate_sentences
from xnli_tta.translation.service import FunctionTranslator
from xnli_tta.translation.service_cache import ServiceCache, reject_output
lazy from xnli_tta.translation.models import ModelPool  # imports torch, which a fully cached run does not need

SENTENCE_BATCH_SIZES = {"cpu": 128, "cuda": 8192}  # each batch is written to the cache when it completes
MAX_FUNCTION_BATCH_SIZE = 256
MIN_OUTAGE_SENTENCES = 32  # failures in a smaller batch drop their views, but do not abort the job
MAX_OUTAGE_SUCCESS_SHARE = 0.1
OUTAGE_REASONS = {"empty", "looping", REPEATED_OUTPUT, *MESSAGE_REASONS}


class TranslationStep(NamedTuple):
    hop: Hop
    beam_count: int
    rank: int = 0  # the index of the hypothesis that is the step's output


Recipe = tuple[TranslationStep, ...]
OutputLookup = Callable[[TranslationStep, list[str]], dict[str, TranslationOutput]]


class Fault(NamedTuple):
    reason: str
    sentence: str
    output: str


@dataclass
class Translation:
    text: str  # a sentence whose translation was rejected remains in the source language
    source_length: int  # the total length of the source sentences that contain letters
    rejected_length: int = 0  # the total length of the source sentences whose translation was rejected
    faults: list[Fault] = field(default_factory=list)
    is_truncated: bool = False  # whether sentences beyond `max_tokens` were omitted


class Translator:
    """Translates with `name`: `marian`, a model or `module:function`. Texts far over `max_tokens` are truncated."""

    def __init__(self, name: str = "marian", options: MtOptions = MtOptions(), max_tokens: int = 512) -> None:
        self.router = Router(name, options.routes)
        self.options = options
        self.max_tokens = max_tokens
        self.device = "cpu"
        self.on_batch: Callable[[int], object] = lambda sentence_count: None
        self.caches: dict[tuple[Hop, int], Cache | ServiceCache] = {}  # by hop and beam count
        self.retry_rejected = True  # whether a later call requests a function's rejected outputs again
        self.rejected_outputs: dict[Hop, dict[str, TranslationOutput]] = {}

    @cached_property
    def model_pool(self) -> ModelPool:
        return ModelPool(self.options.memory_gb * 1e9)

    def unload_models(self) -> None:
        vars(self).pop("model_pool", None)

    def build_recipe(self, languages: Sequence[str], hypotheses: int = 1, rank: int = 0) -> Recipe:
        """Return the steps through `languages`. The last step selects `rank` from at least `hypotheses` beams."""
        *earlier_hops, last_hop = (
            hop for source, target in itertools.pairwise(languages) for hop in self.router.find_route(source, target)
        )
        if hypotheses > 1 and isinstance(self.router.get_model(last_hop.model_name), FunctionTranslator):
            raise InputError(
                f"--views: {last_hop.model_name} returns one translation per text, so it cannot make "
                f"beams:{hypotheses}. Remove that view, or pass a model to --translator."
            )
        earlier_steps = [TranslationStep(hop, self.options.beams) for hop in earlier_hops]
        last_step = TranslationStep(last_hop, max(self.options.beams, hypotheses), rank)
        return *earlier_steps, last_step

    def get_step_name(self, step: TranslationStep) -> str:
        """Return the name of the cache of `step`, which covers every input of a translation except the sentence."""
        model = self.router.get_model(step.hop.model_name)
        prompt_key = self.router.get_prompt(step.hop).serialize_key()
        beam_count = 1 if isinstance(model, FunctionTranslator) else step.beam_count
        fingerprint = compute_fingerprint([model.revision, memoryview(prompt_key), beam_count])
        return f"{step.hop.source}-{step.hop.target}-{fingerprint}"

    def get_recipe_fingerprint(self, recipe: Recipe) -> str:
        step_keys = [(self.get_step_name(step), step.rank) for step in recipe]
        return compute_fingerprint([self.max_tokens, *step_keys])

    def describe_recipe(self, recipe: Recipe) -> str:
        models = (self.router.get_model(step.hop.model_name) for step in recipe)
        return " then ".join(f"{model.name} at {model.revision[:8]}" for model in models)

    def get_cache(self, step: TranslationStep) -> Cache | ServiceCache:
        key = (step.hop, step.beam_count)
        if key not in self.caches:
            name = self.get_step_name(step)
            is_service = isinstance(self.router.get_model(step.hop.model_name), FunctionTranslator)
            cache = Cache(name, track_sources=is_service, aliases=_list_cache_aliases(name))
            self.caches[key] = ServiceCache(cache, step.hop) if is_service else cache
        return self.caches[key]

    def translate_texts(
        self, texts: Sequence[str], recipe: Recipe, get_outputs: OutputLookup | None = None
    ) -> list[Translation]:
        """Return one Translation per text. A dry run passes `get_outputs`, which replaces the models."""
        source_language = recipe[0].hop.source
        target_language = recipe[-1].hop.target
        all_sentences = {text: split_sentences(text, source_language) for text in dict.fromkeys(texts)}
        used_sentences = {
            text: truncate_sentences(sentences, self.max_tokens) for text, sentences in all_sentences.items()
        }
        source_sentences = filter(has_letters, itertools.chain.from_iterable(used_sentences.values()))
        translated_sentences, faults = _run_steps(source_sentences, recipe, get_outputs or self._translate_sentences)

        translations = {}
        for text, sentences in used_sentences.items():
            rejected_sentences = [sentence for sentence in sentences if sentence in faults]
            output_sentences = [translated_sentences.get(sentence, sentence) for sentence in sentences]
            translations[text] = Translation(
                join_sentences(output_sentences, target_language) if has_letters(text) else text,
                sum(map(len, filter(has_letters, sentences))),
                sum(map(len, rejected_sentences)),
                [faults[sentence] for sentence in rejected_sentences],
                len(sentences) < len(all_sentences[text]),
            )
        return [translations[text] for text in texts]

    def _translate_sentences(self, step: TranslationStep, sentences: list[str]) -> dict[str, TranslationOutput]:
        """Return an output for every sentence, translating the sentences that are not cached."""
        cache = self.get_cache(step)
        cached_outputs = cache.get_outputs(sentences)
        rejected_outputs = self.rejected_outputs.get(step.hop, {})
        outputs = {sentence: rejected_outputs[sentence] for sentence in sentences if sentence in rejected_outputs}
        outputs |= cached_outputs
        missing_sentences = [sentence for sentence in sentences if sentence not in outputs]
        if not missing_sentences:
            return outputs

        missing_sentences.sort(key=len, reverse=True)
        device_type = self.device.partition(":")[0]
        batch_size = SENTENCE_BATCH_SIZES.get(device_type, SENTENCE_BATCH_SIZES["cpu"])
        if isinstance(cache, ServiceCache):
            batch_size = min(batch_size, MAX_FUNCTION_BATCH_SIZE)
        for start in range(0, len(missing_sentences), batch_size):
            batch = missing_sentences[start : start + batch_size]
            outputs |= self._translate_batch(step, batch, len(cached_outputs))
            self.on_batch(len(batch))
        if isinstance(cache, ServiceCache):
            return self._recheck_outputs(step.hop, cache, outputs)
        return outputs | cache.get_outputs(missing_sentences)  # an earlier write by another process takes precedence

    def _translate_batch(
        self, step: TranslationStep, batch: list[str], cached_count: int
    ) -> dict[str, TranslationOutput]:
        hop = step.hop
        cache = self.get_cache(step)
        model = self.router.get_model(hop.model_name)
        if isinstance(model, FunctionTranslator):
            assert isinstance(cache, ServiceCache)
            batch_outputs = model.translate_sentences(batch, hop.source_tag or hop.source, hop.target)
            outputs = cache.add_valid_outputs(dict(zip(batch, batch_outputs, strict=True)))
            require_valid_outputs(hop, outputs, cached_count)
            return outputs
        assert isinstance(cache, Cache)
        prompt = self.router.get_prompt(hop)
        batch_outputs = self.model_pool.translate_sentences(model, self.device, batch, prompt, step.beam_count)
        outputs = dict(zip(batch, batch_outputs, strict=True))
        require_valid_outputs(hop, outputs)
        cache.add_outputs(outputs)
        return outputs

    def _recheck_outputs(
        self, hop: Hop, cache: ServiceCache, outputs: Mapping[str, TranslationOutput]
    ) -> dict[str, TranslationOutput]:
        """Reject the `outputs` that `cache` does not return, as a later batch may invalidate earlier entries."""
        valid_outputs = cache.get_outputs(outputs)
        rejected_outputs = {
            sentence: output if output.rejection_reason else reject_output(output, REPEATED_OUTPUT)
            for sentence, output in outputs.items()
            if sentence not in valid_outputs
        }
        if not self.retry_rejected:
            self.rejected_outputs.setdefault(hop, {}).update(rejected_outputs)
        return valid_outputs | rejected_outputs


def require_valid_outputs(hop: Hop, outputs: Mapping[str, TranslationOutput], cached_count: int = 0) -> None:
    """Raise if the valid share of `outputs` is at most `MAX_OUTAGE_SUCCESS_SHARE`, as in a service outage.

    A batch no larger than `cached_count`, the number of cache hits in the same call, is exempt: it may contain only
    the sentences that an earlier run rejected.
    """
    if len(outputs) < MIN_OUTAGE_SENTENCES or len(outputs) <= cached_count:
        return
    failures = []
    for checked_count, (sentence, output) in enumerate(outputs.items(), start=1):
        reason = find_fault(sentence, output, 0, hop.source, hop.target)
        if reason in OUTAGE_REASONS:
            failures.append((reason, output.texts[0]))
        if checked_count - len(failures) > MAX_OUTAGE_SUCCESS_SHARE * len(outputs):
            return
    reason, text = failures[0]
    raise TranslatorError(
        f"The translator {hop.model_name} failed: {len(failures)} of {len(outputs)} outputs from {hop.source} to "
        f"{hop.target} were rejected, such as {text[:80]!r} ({reason}). They were not cached. Rerun the command when "
        "the translator works, or choose another --translator."
    )


def _run_steps(
    source_sentences: Iterable[str], recipe: Recipe, get_outputs: OutputLookup
) -> tuple[dict[str, str], dict[str, Fault]]:
    """Return the accepted translations and the faults, both by source sentence.

    A sentence that `get_outputs` omits passes through that step unchanged, so a dry run can estimate later steps.
    """
    translations = {sentence: sentence for sentence in source_sentences}
    faults: dict[str, Fault] = {}
    for step in recipe:
        step_inputs = list(dict.fromkeys(filter(has_letters, translations.values())))
        outputs = get_outputs(step, step_inputs)
        for source_sentence, step_input in list(translations.items()):
            output = outputs.get(step_input)
            if output is None:
                continue
            text = output.texts[step.rank].strip() if step.rank < len(output.texts) else ""
            if reason := find_fault(step_input, output, step.rank, step.hop.source, step.hop.target):
                faults[source_sentence] = Fault(reason, step_input, text)
                del translations[source_sentence]
            else:
                translations[source_sentence] = text
    return translations, faults


def _list_cache_aliases(name: str) -> list[str]:
    """Return the names of the same cache under equivalent language codes, such as nb-en-HASH for no-en-HASH."""
    *languages, fingerprint = name.split("-")
    equivalent_codes = [(code, *EQUIVALENT_CODES.get(code, ())) for code in languages]
    names = ["-".join([*codes, fingerprint]) for codes in itertools.product(*equivalent_codes)]
    return names[1:]  # the first is `name`
