"""Patterns for error cells, placeholders, outage messages and refusals.

The patterns use the syntax that Python's `re` and Arrow's RE2 share, and ignore case.
"""

import re
from typing import NamedTuple

from xnli_tta.translation.checks import has_letters
from xnli_tta.translation.language_tables import get_relative_length

ERROR_CELL = "error cell"
PLACEHOLDER = "placeholder"
OUTAGE = "outage message"
REFUSAL = "refusal"
MESSAGE_REASONS = (ERROR_CELL, PLACEHOLDER, OUTAGE, REFUSAL)
MAX_LITERAL_LENGTH_RATIO = 1.4
LITERAL_LENGTH_SMOOTHING = 8


class MessagePattern(NamedTuple):
    """An output that matches `pattern` is rejected, unless its source contains the same phrase or `source_marker`."""

    reason: str
    pattern: str
    source_marker: str = ""  # matches a source that is itself such a message
    may_be_literal: bool = False  # whether it is a valid translation of a source of similar length


SAME_STATUS = "<status>"  # in a `source_marker`, the status code that the output contains
_STATUS_CODE = r"[45]\d\d"
_STATUS_PHRASE = (
    r"(?:too many requests|bad request|unauthori[sz]ed|forbidden|not found|payment required|bad gateway|"
    r"(?:request|gateway) time-?out|internal (?:server )?error|service (?:temporarily )?unavailable|"
    r"(?:client|server) error|quota exceeded|resource.exhausted|(?:payload|request entity) too large)"
)
_OUTAGE_PHRASE = (
    rf"(?:{_STATUS_PHRASE}|(?:unknown |network |connection |api )?error|failed|time-?out|access denied|"
    r"(?:the )?(?:service|server|model|system) (?:is )?(?:currently |temporarily )?"
    r"(?:unavailable|not available|overloaded|busy|down)(?: for maintenance)?|"
    r"(?:an? )?(?:unexpected |internal |unknown )?error (?:has )?occurred|(?:oops.? )?something went wrong|"
    r"(?:the )?(?:request|connection|read) (?:timed out|refused|reset|failed)|"
    r"(?:please )?(?:try again|retry)(?: later)?)"
)
_APOLOGY = r"(?:(?:i.m|i am) (?:very |really )?sorry|sorry|i apologi[sz]e|unfortunately)"
_INABILITY = r"i(?: can.?t| can ?not| won.t| will not|(?:.m| am) (?:unable|not able) to)"

MESSAGE_PATTERNS = (
    # Excel, Google Sheets and LibreOffice, with Excel's localized names.
    MessagePattern(
        ERROR_CELL,
        r"^\s*(?:#[¡¿]?(?:value|valor|valeur|valore|wert|waarde|arg|знач|ref|rif|bezug|verw|ссылка|name|nom|nome|"
        r"nombre|naam|имя|div/0|num|zahl|null|error|spill|calc|field|blocked|connect|busy|unknown|getting_data|"
        r"n/a|n/d|n/b|nv|н/д)[!?]?|err:\d{3}|'?=(?:google)?translate\(.*)\s*$",
    ),
    MessagePattern(
        PLACEHOLDER,
        r"^\s*[\[(<]?(?:n/a|<?na>|nan|null|nil|undefined|todo|tbd|\\n|\[?object object|untranslated|not translated|"
        r"no translation(?: (?:is )?(?:available|found))?|(?:missing|pending) translation|"
        r"translation (?:is )?(?:missing|pending|failed|error|unavailable|not available))[\])>.!]?\s*$",
    ),
    MessagePattern(
        PLACEHOLDER,
        r"^\s*(?:loading|translating|processing|please wait|cargando|chargement|wird geladen|carregando|загрузка)"
        r" ?(?:\.\.\.|…)\s*$",
        source_marker=r"^.{1,25}(?:\.\.\.|…)\s*$",
    ),
    MessagePattern(PLACEHOLDER, r"^\s*(?:none|loading|pending|true|false)\s*$", may_be_literal=True),
    MessagePattern(
        OUTAGE,
        rf"\b{_STATUS_CODE}\W{{1,4}}{_STATUS_PHRASE}|{_STATUS_PHRASE}\W{{1,4}}{_STATUS_CODE}\b|"
        rf"^\W*(?:http(?:/\d\.?\d?)?|(?:http |api )?error|status)(?:.code)?\W{{1,4}}{_STATUS_CODE}\b",
        source_marker=rf"(?<!\d){SAME_STATUS}(?!\d)",
    ),
    MessagePattern(OUTAGE, r"^\s*<(?:!doctype|html|head|body|\?xml)\b", source_marker="<"),
    MessagePattern(OUTAGE, r"""^\s*\[?\{\s*["'](?:errors?|message|detail|status|code|type)["']\s*:""", r"\{"),
    MessagePattern(
        OUTAGE,
        r"^\W*(?:traceback \(most recent call last\)|[a-z][a-z_.]+(?:error|exception)[:(]|mymemory warning|"
        r"query length limit exceeded|invalid (?:source|target) language|you exceeded your current quota)",
    ),
    MessagePattern(
        OUTAGE,
        r"^\W*(?:(?:api|your|daily|user) )*(?:(?:rate.limit|quota) (?:has been )?(?:exceeded|reached)|"
        r"(?:invalid|incorrect|missing) api.key|api.key (?:is )?(?:not valid|invalid|expired))",
        source_marker=r"\bapi\b|quota|cuota|limit|límit|лимит",
    ),
    MessagePattern(
        OUTAGE,
        r"^\s*(?:\[(?:translation )?error[\]:]|(?:translation (?:error|failed)|error translating)\W*[:\"'])",
        source_marker=r"^[^:\]：]{1,30}[:\]：]",
    ),
    MessagePattern(OUTAGE, r"^\s*(?:error|exception):", source_marker="[:：]"),
    MessagePattern(OUTAGE, rf"^\W*(?:{_OUTAGE_PHRASE}\W*){{1,3}}$", may_be_literal=True),
    MessagePattern(
        REFUSAL,
        rf"^\W*(?:as an ai\b|(?:{_APOLOGY},? (?:but )?)(?:as an ai\b|(?:the|this) (?:provided |given )?"
        r"(?:text|sentence|phrase|input)\b.*(?:provide|translat))|"
        rf"(?:{_APOLOGY},? (?:but )?)?{_INABILITY} (?:translate\b|(?:provide|help with|assist with) (?:a |the )?"
        r"translat|(?:assist|help|comply|fulfill?|complete|process)(?: you)?(?: with)? (?:that|this|your) request)|"
        rf"{_APOLOGY},? but {_INABILITY} (?:assist|help)(?: you)? with (?:that|this)\W*$|"
        r"please provide (?:me with )?(?:a|the) (?:text|sentence)\b.*translat)",
        source_marker=r"tradu|übersetz|vertal|перев|翻译|翻訳|\b(?:ia|ki)\b",
    ),
    MessagePattern(
        REFUSAL,
        rf"^\W*(?:{_APOLOGY},? )?{_INABILITY} (?:assist|help)(?: you)? with (?:that|this)\W*$",
        may_be_literal=True,
    ),
)
_PUNCTUATION_ONLY = r"^[\s!-/:-@\[-`{-~–—…]+$"
COMBINED_MESSAGE_PATTERN = "(?i)" + "|".join(
    [_PUNCTUATION_ONLY, *(f"(?:{message.pattern})" for message in MESSAGE_PATTERNS)]
)
_REGEX_FLAGS = re.IGNORECASE | re.ASCII  # as in RE2, whose \w and \b are ASCII
_MESSAGE_REGEX = re.compile(COMBINED_MESSAGE_PATTERN, _REGEX_FLAGS)
MAX_MESSAGE_LENGTH = 2000  # only a prefix of this length is matched


def classify_message(source: str, output: str, source_language: str, target_language: str) -> str | None:
    """Return the type of message that `output` is, or None if it may be a translation of `source`."""
    output = output[:MAX_MESSAGE_LENGTH]
    if not _MESSAGE_REGEX.search(output):
        return None
    if re.match(_PUNCTUATION_ONLY, output):
        return PLACEHOLDER if has_letters(source) else None
    source_length = len(source) / get_relative_length(source_language) + LITERAL_LENGTH_SMOOTHING
    output_length = len(output) / get_relative_length(target_language) + LITERAL_LENGTH_SMOOTHING
    has_similar_length = max(source_length, output_length) <= MAX_LITERAL_LENGTH_RATIO * min(
        source_length, output_length
    )
    for message in MESSAGE_PATTERNS:
        match = re.search(message.pattern, output, _REGEX_FLAGS)
        if not match or _contains_phrase(source, match[0]) or (message.may_be_literal and has_similar_length):
            continue
        source_marker = message.source_marker
        if status := re.search(_STATUS_CODE, match[0]):
            source_marker = source_marker.replace(SAME_STATUS, status[0])
        if not source_marker or not re.search(source_marker, source, re.IGNORECASE):
            return message.reason
    return None


def is_ambiguous_message(text: str) -> bool:
    """Return True if `text` is an outage message or a refusal that could also be a translation."""
    patterns = (
        message.pattern for message in MESSAGE_PATTERNS if message.may_be_literal and message.reason != PLACEHOLDER
    )
    return any(re.search(pattern, text[:MAX_MESSAGE_LENGTH], _REGEX_FLAGS) for pattern in patterns)


def _contains_phrase(source: str, phrase: str) -> bool:
    """Return True if `source` contains `phrase`. A single word, such as "error" or "todo", must be the whole source."""
    phrase = phrase.strip(" .!").casefold()
    source = source.strip(" .!").casefold()
    return phrase == source if phrase.isalpha() else phrase in source
