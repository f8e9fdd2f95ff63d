"""Translator functions for `--translator services:NAME`."""

import json
import os
import signal
from pathlib import Path

CALL_LOG_PATH = Path("calls.jsonl")
UNTRANSLATABLE_WORD = "FROG"


def read_calls():
    """Return [source, target, texts] for each call of `swap_prefixes` in the current directory."""
    if not CALL_LOG_PATH.exists():
        return []
    return [json.loads(line) for line in CALL_LOG_PATH.read_text().splitlines()]


def swap_prefixes(texts, source, target):
    """Translate between toy languages, whose words are English words prefixed with the language code.

    A text that contains UNTRANSLATABLE_WORD yields an empty string.
    """
    with CALL_LOG_PATH.open("a") as file:
        print(json.dumps([source, target, texts]), file=file)
    if str(len(read_calls())) == os.environ.get("TEST_KILL_AT_CALL"):
        os.kill(os.getpid(), signal.SIGKILL)
    return [_translate_text(text, source, target) for text in texts]


def _translate_text(text, source, target):
    if UNTRANSLATABLE_WORD in text:
        return ""
    source_prefix = "" if source == "en" else source
    target_prefix = "" if target == "en" else target
    return " ".join(target_prefix + word.removeprefix(source_prefix) for word in text.split())


def omit_first_text(texts, source, target):
    return texts[1:]


def raise_connection_error(texts, source, target):
    raise ConnectionError("no response")


def append_pivot_marker(texts, source, target):
    """Like `swap_prefixes`, but a translation into English ends with a word that names its source language."""
    suffix = f" via{source}" if target == "en" else ""
    return [text + suffix for text in swap_prefixes(texts, source, target)]
