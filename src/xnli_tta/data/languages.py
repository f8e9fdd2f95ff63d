"""Language codes such as `zh`, and language tags such as `zh-Hant`, which add a script that is not the default."""

from functools import cache

lazy import langcodes

from xnli_tta.data.text import normalize_keyword
from xnli_tta.errors import InputError

UNKNOWN_LANGUAGE = "und"
XNLI_LANGUAGES = ("ar", "bg", "de", "el", "en", "es", "fr", "hi", "ru", "sw", "th", "tr", "ur", "vi", "zh")
# The aliases of each canonical code. Stored aggregators and caches may use an alias.
EQUIVALENT_CODES = {"no": ("nb",), "fil": ("tl",), "sr": ("sh",)}
# Missing-value markers in a language column. Several are also ISO 639-3 codes of languages with few speakers.
LANGUAGE_PLACEHOLDERS = frozenset(
    ("", "-", "--", "?", "??", "???", "n/a", "#n/a", "n.a", "na", "nan", "nil", "none", "null", "missing", "auto")
) | {"unknown", "undefined", "undetermined", "unk", "un", "tba", "tbc", "tbd", "todo", "xx", "xxx", "zz"}
LANGUAGE_PLACEHOLDERS |= {"all", "any", "mis", "mix", "mixed", "mul", "multiple", "oth", "other", "zxx"}
# Subsets and styles of a default script, which are treated as the default script.
SCRIPT_VARIANTS = ("Aran", "Hang", "Hani", "Hira", "Kana", "Zyyy", "Zzzz")


def is_language_placeholder(name: str) -> bool:
    return normalize_keyword(name).lower() in LANGUAGE_PLACEHOLDERS


def get_base_language(tag: str) -> str:
    """Return the code of a tag: `zh` for `zh-Hant`."""
    return tag.partition("-")[0]


def canonicalize_code(code: str) -> str:
    return next((canonical for canonical, aliases in EQUIVALENT_CODES.items() if code in aliases), code)


@cache
def find_language_tag(name: str) -> str | None:
    """Return the shortest code for a code or an English name, with its script unless that is the default script."""
    name = normalize_keyword(name)
    if name.lower() in XNLI_LANGUAGES:  # fast path that avoids importing langcodes
        return name.lower()

    if langcodes.tag_is_valid(name):
        language = langcodes.Language.get(name)
    else:
        try:
            language = langcodes.find(name, language="en")
        except LookupError:
            return None
        # `find` matches approximately, so a misspelling could resolve to a different language.
        if _split_words(name) not in map(_split_words, (language.language_name(), language.display_name())):
            return None
    code = language.prefer_macrolanguage().language
    if not code or len(code) > 3 or not code.isalpha():
        return None
    code = canonicalize_code(code)
    script = language.maximize().script if code == "zh" else language.script  # zh-TW implies Hant
    if script in (None, *SCRIPT_VARIANTS, langcodes.Language.get(code).maximize().script):
        return code
    return f"{code}-{script}"


def _split_words(name: str) -> set[str]:
    return {word.strip("(),") for word in name.lower().split()}


def find_language(name: str) -> str | None:
    """Return the shortest code for `fr`, `FR`, `fr-CA`, `fra`, `fra_Latn` or `French`, or None for no language."""
    tag = find_language_tag(name)
    return get_base_language(tag) if tag else None


def parse_language_tag(name: str, location: str) -> str:
    tag = UNKNOWN_LANGUAGE if name.lower() == UNKNOWN_LANGUAGE else find_language_tag(name)
    if tag is None:
        raise InputError(f"{location}: {describe_unknown_language(name)}")
    return tag


def describe_unknown_language(name: str) -> str:
    return f"unknown language {name[:40]!r}. Use a code such as fr, or a name such as French."


def parse_language_code(name: str, location: str) -> str:
    return get_base_language(parse_language_tag(name, location))
