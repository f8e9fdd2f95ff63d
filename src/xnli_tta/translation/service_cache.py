"""The cache of a translator function, which stores and returns only outputs that pass every check.

A model is deterministic, so its cache stores rejected outputs too. A service may recover, so its rejected outputs are
requested again. New outputs are also compared with cached ones, to detect repetition across calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from xnli_tta.core.redaction import redact_secrets
from xnli_tta.translation.cache import Cache
from xnli_tta.translation.cache_log import CacheEntry, hash_output, hash_sentence
from xnli_tta.translation.checks import TranslationOutput, find_fault
from xnli_tta.translation.messages import MESSAGE_REASONS, OUTAGE, is_ambiguous_message
from xnli_tta.translation.non_translations import (
    MAX_COMPARED_SOURCES,
    MIN_SHARING_SOURCES,
    REPEATED_OUTPUT,
    SharedOutput,
    find_non_translations,
)
from xnli_tta.translation.routes import Hop


class ServiceCache:
    def __init__(self, cache: Cache, hop: Hop) -> None:
        self.cache = cache  # with `track_sources`
        self.languages = (hop.source, hop.target)

    def get_outputs(self, sentences: Iterable[str]) -> dict[str, TranslationOutput]:
        """Return each sentence's oldest valid output."""
        entries = self.cache.find_entries(sentences)
        rejected_ids = self.cache.list_rejected_output_ids()
        outputs: dict[str, TranslationOutput] = {}
        unchecked_outputs: dict[str, TranslationOutput] = {}
        for sentence, candidates in entries.items():
            candidates = [entry for entry in candidates if _get_output_id(entry.output) not in rejected_ids]
            # An entry with a source was checked when it was written, and overrides older unchecked entries.
            checked_entry = next((entry for entry in candidates if entry.source is not None), None)
            if checked_entry:
                outputs[sentence] = checked_entry.output
            elif candidates:
                unchecked_outputs[sentence] = candidates[0].output
        reasons = self._find_faults(unchecked_outputs, is_cached=True)
        return outputs | {sentence: output for sentence, output in unchecked_outputs.items() if sentence not in reasons}

    def add_valid_outputs(self, outputs: Mapping[str, TranslationOutput]) -> dict[str, TranslationOutput]:
        """Store the outputs that pass the checks. Return all outputs, with `rejection_reason` set on the others."""
        reasons = self._find_faults(outputs, is_cached=False)
        # These outputs could pass the checks for another sentence. Marking also invalidates their earlier entries.
        rejected_ids = {
            _get_output_id(outputs[sentence])
            for sentence, reason in reasons.items()
            if reason == REPEATED_OUTPUT
            or (reason in MESSAGE_REASONS and is_ambiguous_message(outputs[sentence].texts[0]))
        }
        for output_id in rejected_ids:
            self.cache.mark_output_rejected(output_id)
        accepted_outputs = {sentence: output for sentence, output in outputs.items() if sentence not in reasons}
        self.cache.add_outputs(accepted_outputs)
        rejected_outputs = {sentence: reject_output(outputs[sentence], reason) for sentence, reason in reasons.items()}
        return accepted_outputs | rejected_outputs

    def _find_faults(self, outputs: Mapping[str, TranslationOutput], is_cached: bool) -> dict[str, str]:
        if not outputs:
            return {}
        sentences = list(outputs)
        texts = [output.texts[0] for output in outputs.values()]
        reasons = {
            sentences[index]: reason
            for index, reason in find_non_translations(sentences, texts, *self.languages).items()
            if texts[index].strip()
        }
        for sentence, text in zip(sentences, texts, strict=True):
            if _adds_secret(sentence, text):
                reasons.setdefault(sentence, OUTAGE)
        remaining_outputs = {sentence: output for sentence, output in outputs.items() if sentence not in reasons}
        reasons |= dict.fromkeys(self._find_repeated_outputs(remaining_outputs, is_cached), REPEATED_OUTPUT)
        for sentence, output in remaining_outputs.items():
            if sentence not in reasons and (reason := find_fault(sentence, output, 0, *self.languages)):
                reasons[sentence] = reason
        return reasons

    def _find_repeated_outputs(self, outputs: Mapping[str, TranslationOutput], is_cached: bool) -> list[str]:
        """Return the sentences whose output is rejected because unrelated cached sentences share it.

        Entries without a source are counted only if `is_cached`. Outputs that they invalidate are requested once more.
        """
        groups: defaultdict[int, list[str]] = defaultdict(list)
        for sentence, output in outputs.items():
            groups[hash_output(output)].append(sentence)
        rejected_ids = self.cache.list_rejected_output_ids()
        repeated_hashes = [key for key, group in groups.items() if _get_output_id(outputs[group[0]]) in rejected_ids]

        cached_counts, total_count = self.cache.count_outputs(groups)
        if not is_cached:
            total_count += len(outputs)
        min_count = MIN_SHARING_SOURCES + 1 if is_cached else MIN_SHARING_SOURCES  # cached outputs are counted twice
        shared_hashes = {key for key, count in cached_counts.items() if count and count + len(groups[key]) >= min_count}
        samples: defaultdict[int, list[CacheEntry]] = defaultdict(list)
        if shared_hashes:
            for entry in self.cache.sample_entries(shared_hashes, MAX_COMPARED_SOURCES):
                samples[hash_output(entry.output)].append(entry)

        for output_hash, entries in samples.items():
            sources = {*groups[output_hash], *(entry.source for entry in entries if entry.source is not None)}
            unlisted_hashes = {entry.sentence_hash for entry in entries} - set(map(hash_sentence, sources))
            sampled_count = round(total_count * len(entries) / max(len(entries), cached_counts[output_hash]))
            unlisted_count = len(unlisted_hashes) if is_cached else 0
            shared_output = SharedOutput(entries[0].output.texts[0], list(sources), sampled_count, unlisted_count)
            if shared_output.is_non_translation(*self.languages):
                repeated_hashes.append(output_hash)
        return [sentence for output_hash in repeated_hashes for sentence in groups[output_hash]]


def reject_output(output: TranslationOutput, reason: str) -> TranslationOutput:
    """Set `rejection_reason`, and redact secrets, because a rejected output is logged and written to a file."""
    return output._replace(texts=[redact_secrets(output.texts[0])], rejection_reason=reason)


def _adds_secret(source: str, output: str) -> bool:
    """Return True if only `output` contains a credential, as an error message that quotes its request does."""
    has_assignment = "=" in output or ":" in output
    return has_assignment and redact_secrets(output) != output and redact_secrets(source) == source


def _get_output_id(output: TranslationOutput) -> str:
    return f"{hash_output(output):016x}"
