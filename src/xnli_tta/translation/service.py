"""A translator plug-in: `module:function`, called as `function(texts, source, target)`."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from xnli_tta.core.plugins import convert_plugin_errors, load_plugin
from xnli_tta.errors import InputError, TranslatorError
from xnli_tta.translation.checks import TranslationOutput


@dataclass(frozen=True)
class FunctionTranslator:
    name: str
    function: Callable[[list[str], str, str], Sequence[str]]
    revision: str  # part of the cache key
    licence: str = "user-defined"

    @classmethod
    def from_reference(cls, reference: str) -> FunctionTranslator:
        plugin = load_plugin(reference, "translator")
        return cls(reference, plugin.target, plugin.fingerprint)

    def translate_sentences(self, texts: Sequence[str], source: str, target: str) -> list[TranslationOutput]:
        with convert_plugin_errors(TranslatorError, f"The translator {self.name} failed on {source} to {target}"):
            result: Any = self.function(list(texts), source, target)
            outputs = _list_outputs(result)
        if outputs is None:
            result_description = f"a {type(result).__name__}"
        elif len(outputs) != len(texts):
            result_description = f"{len(outputs)} values"
        elif invalid_types := [type(output).__name__ for output in outputs if not isinstance(output, str)]:
            result_description = f"an element of type {invalid_types[0]}"
        else:  # a lone surrogate could not be stored or tokenized
            encodable_texts = (output.encode(errors="replace").decode() for output in outputs)
            return [TranslationOutput([text], [False], [0.0]) for text in encodable_texts]
        raise InputError(
            f"The translator {self.name} must return a list with one string for each of its {len(texts)} texts, in "
            f"the same order, but returned {result_description}."
        )


def _list_outputs(result: Any) -> list[Any] | None:
    """Return the elements of `result`, or None if iterating would yield keys, column names or an arbitrary order."""
    if isinstance(result, str):
        return [result]
    if isinstance(result, Mapping | Set | bytes) or not isinstance(result, Iterable) or getattr(result, "ndim", 1) != 1:
        return None
    return list(result)
