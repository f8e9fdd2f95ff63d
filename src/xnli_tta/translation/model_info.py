"""A translation model's metadata, read without its weights: family, revision, languages and licence."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

lazy import langcodes

from xnli_tta.core.hub import WEIGHT_FILES, fetch_snapshot, fetch_weights
from xnli_tta.core.storage import compute_file_fingerprint, compute_fingerprint, read_json
from xnli_tta.core.weights import require_safe_weights
from xnli_tta.data.languages import find_language, get_base_language
from xnli_tta.errors import InputError
from xnli_tta.translation.language_tables import (
    LANGUAGE_TABLES,
    MARIAN_TABLES,
    get_default_script,
    list_group_languages,
    list_model_codes,
)

TOKENIZER_FILES = ["*.json", "*.spm", "*.model"]
MARIAN_LANGUAGE_TOKEN = re.compile(r'"(>>[\w-]+<<)"')
NLLB_LANGUAGE_TOKEN = re.compile(r'"([a-z]{3}_[A-Z][a-z]{3})"')
MAX_T5_VOCABULARY_SIZE = 33_000  # T5 architectures with a larger vocabulary, such as MADLAD, use other prompts


@dataclass(frozen=True)
class Prompt:
    """The inputs that specify a model's source and target languages."""

    prefix_tokens: tuple[str, ...] = ()  # prepended to the source tokens
    prefix_text: str = ""  # prepended to the source text
    forced_tokens: tuple[str, ...] = ()  # the first output tokens

    def serialize_key(self) -> bytes:
        """Return the prompt's part of a cache key. Changing this format invalidates every translation cache."""
        return (
            f"Prompt(tokens={self.prefix_tokens!a}, text={self.prefix_text!a}, forced={self.forced_tokens!a})".encode()
        )


@dataclass(frozen=True)
class TranslationModelInfo:
    name: str
    directory: Path  # for a hub model, its snapshot, which may not contain the weights yet
    is_on_hub: bool

    @classmethod
    def from_name(cls, name: str) -> TranslationModelInfo:
        """Return the metadata of the model `name`, a local directory or a hub model ID."""
        directory = Path(name).expanduser()
        is_on_hub = not directory.is_dir()
        if is_on_hub:
            directory = fetch_snapshot(name, [*TOKENIZER_FILES, "README.md"])
        if not (directory / "config.json").is_file():
            raise InputError(
                f"The translation model {name} has no config.json. Pass a model directory or a hub model ID to "
                "--translator or --mt.routes."
            )
        return cls(name, directory, is_on_hub)

    @cached_property
    def revision(self) -> str:
        """Return the hub commit, or a hash of the local model files. It is part of the cache key."""
        if self.is_on_hub:
            return self.directory.name
        paths = sorted(path for pattern in [*TOKENIZER_FILES, *WEIGHT_FILES] for path in self.directory.glob(pattern))
        return compute_fingerprint(map(compute_file_fingerprint, paths))

    @property
    def licence(self) -> str:
        match = re.search(r"^license:\s*(\S.*)$", self._read_text_files("README.md"), re.MULTILINE)
        return match[1].strip("\"' ") if match else "not stated"

    @cached_property
    def family(self) -> str:
        config = read_json(self.directory / "config.json")
        model_type = config.get("model_type")
        if model_type == "m2m_100":
            return "nllb" if NLLB_LANGUAGE_TOKEN.search(self._read_special_tokens()) else "m2m100"
        if model_type == "t5" and config.get("vocab_size", 0) <= MAX_T5_VOCABULARY_SIZE:
            return "flan-t5" if "gated" in config.get("feed_forward_proj", "") else "t5"
        if model_type == "marian":
            return model_type
        raise InputError(
            f"{self.name} is not a Marian, NLLB, M2M100, T5 or Flan-T5 model: its model_type is {model_type!r}. "
            "Pass a model of these families, or module:function, to --translator."
        )

    @cached_property
    def language_tokens(self) -> list[str]:
        if self.family == "m2m100":
            return [f"__{code}__" for code in LANGUAGE_TABLES.m2m100_languages.split()]
        if self.family == "marian":
            return sorted(set(MARIAN_LANGUAGE_TOKEN.findall(self._read_text_files("vocab.json"))))
        if self.family == "nllb":
            return sorted(set(NLLB_LANGUAGE_TOKEN.findall(self._read_special_tokens())))
        return []

    def fetch_weights_directory(self) -> Path:
        if self.is_on_hub:
            return fetch_weights(self.name, self.revision)
        return require_safe_weights(self.directory)

    def get_language_token(self, language: str) -> str | None:
        """Return the model's token for `language`, preferring its default script and no region."""
        for code in list_model_codes(get_base_language(language)):
            tokens = [token for token in self.language_tokens if find_language(token.strip("<>_")) == code]
            if tokens:
                return min(tokens, key=lambda token: _rank_language_token(token, language))
        return None

    def build_prompt(self, source_tag: str, target_language: str, is_explicit: bool) -> Prompt | None:
        """Return the prompt, or None if the language pair is unsupported. `source_tag` may have a script subtag.

        If `is_explicit`, the routing table or --mt.routes selected the model, so its declared languages are ignored.
        """
        source_language = get_base_language(source_tag)
        if self.family in ("t5", "flan-t5"):
            return self._build_t5_prompt(source_language, target_language, is_explicit)
        if self.family == "marian":
            return self._build_marian_prompt(source_language, target_language, is_explicit)
        source_token = self.get_language_token(source_tag)
        target_token = self.get_language_token(target_language)
        if not source_token or not target_token:
            return None
        return Prompt(prefix_tokens=(source_token,), forced_tokens=(target_token,))

    def _build_t5_prompt(self, source_language: str, target_language: str, is_explicit: bool) -> Prompt | None:
        targets = LANGUAGE_TABLES.t5_targets if self.family == "t5" else LANGUAGE_TABLES.flan_t5_targets
        if not is_explicit and target_language not in targets.get(source_language, []):
            return None
        source_name = langcodes.Language.get(source_language).language_name()
        target_name = langcodes.Language.get(target_language).language_name()
        return Prompt(prefix_text=f"translate {source_name} to {target_name}: ")

    def _build_marian_prompt(self, source_language: str, target_language: str, is_explicit: bool) -> Prompt | None:
        if not is_explicit and not self._accepts_language(source_language, "source_lang"):
            return None
        if target_token := self.get_language_token(target_language):
            return Prompt(prefix_tokens=(target_token,))
        if self.language_tokens:  # without a target token, a multilingual model outputs an arbitrary language
            return None
        if not is_explicit and not self._accepts_language(target_language, "target_lang"):
            return None
        return Prompt()

    def _accepts_language(self, language: str, config_key: str) -> bool:
        """Return True if `config_key` in a Marian tokenizer's configuration is absent or includes `language`."""
        path = self.directory / "tokenizer_config.json"
        declared_codes = read_json(path).get(config_key) if path.is_file() else None
        if not declared_codes or declared_codes == "mul" or language in list_group_languages(declared_codes):
            return True
        checkpoint_code = MARIAN_TABLES.checkpoint_names.get(f"{language}-en", "").partition("-")[0]
        valid_codes = [checkpoint_code, *list_model_codes(language)]
        return any(code in valid_codes or find_language(code) in valid_codes for code in declared_codes.split("+"))

    def _read_special_tokens(self) -> str:
        return self._read_text_files("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

    def _read_text_files(self, *file_names: str) -> str:
        """Return the concatenated contents of the files that exist."""
        paths = (self.directory / file_name for file_name in file_names)
        return "\n".join(path.read_text("utf-8", errors="replace") for path in paths if path.is_file())


def _rank_language_token(token: str, language: str) -> tuple[bool, bool, bool, int]:
    """Return a sort key that is lowest for the preferred token of `language`."""
    code, _, variant = token.strip("<>_").partition("_")
    return code in LANGUAGE_TABLES.fallback_codes, variant != get_default_script(language), bool(variant), len(token)
