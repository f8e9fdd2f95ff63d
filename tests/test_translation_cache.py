"""Corruption, compaction and write failures in the translation cache."""

import errno
import os
from pathlib import Path

import pytest

from xnli_tta.errors import InputError
from xnli_tta.translation.cache import MAX_LOG_COUNT, Cache
from xnli_tta.translation.checks import TranslationOutput
from xnli_tta.translation.translator import Translator


def create_outputs(*sentences):
    return {sentence: TranslationOutput([sentence.upper()], [False], [0.0]) for sentence in sentences}


def list_logs():
    return list(Path("cache").rglob("*.log"))


@pytest.mark.parametrize("track_sources", [False, True])
def test_corrupt_byte_invalidates_only_its_own_lines(track_sources):
    expected = create_outputs("one", "two", "three")
    Cache("pair", track_sources).add_outputs(expected)
    [path] = list_logs()
    content = path.read_bytes()
    for index in range(content.index(b"\n") + 1):
        for value in {content[index] ^ 1, content[index] ^ 0x80, 0, 9, 10} - {content[index]}:
            path.write_bytes(content[:index] + bytes([value]) + content[index + 1 :])
            actual = Cache("pair", track_sources).get_outputs(expected)
            assert actual.items() <= expected.items()
            assert "three" in actual


@pytest.mark.parametrize("index_buffer_size", [1, 99])
def test_readers_skip_a_partial_line_and_use_the_oldest_entry(monkeypatch, index_buffer_size):
    monkeypatch.setattr("xnli_tta.translation.cache_log.INDEX_BUFFER_SIZE", index_buffer_size)
    first_output = TranslationOutput(["first\n]"], [False], [0.0])
    second_output = TranslationOutput(["second"], [False], [0.0])
    first_writer = Cache("pair")
    second_writer = Cache("pair")
    first_writer.add_outputs({"a": first_output, "b": first_output})
    log_path = first_writer.active_log_path
    log_path.write_bytes(log_path.read_bytes()[:-3])
    second_writer.add_outputs({"a": second_output, "b": second_output})
    expected = {"a": first_output, "b": second_output}
    assert second_writer.get_outputs("abc") == expected
    assert Cache("pair").get_outputs("abc") == expected


def test_corrupt_entry_is_replaced_by_a_later_entry():
    Cache("pair").add_outputs(create_outputs("one"))
    [path] = list_logs()
    path.write_bytes(path.read_bytes().replace(b"ONE", b"ONF"))
    Cache("pair").add_outputs(create_outputs("one"))
    assert Cache("pair").get_outputs(["one"]) == create_outputs("one")


def test_compaction_preserves_entries_precedence_and_active_writers():
    writer = Cache("pair")
    writer.add_outputs(create_outputs("first"))
    assert writer.get_outputs(["first"])
    sentences = [f"sentence {index}" for index in range(MAX_LOG_COUNT)]
    for sentence in sentences:
        Cache("pair").add_outputs(create_outputs(sentence) | {"first": TranslationOutput(["later"], [False], [0.0])})
    reader = Cache("pair")
    assert len(list_logs()) == 1
    writer.add_outputs(create_outputs("last"))
    expected = create_outputs("first", *sentences, "last")
    assert reader.get_outputs(expected) == writer.get_outputs(expected) == expected


def test_cache_under_an_equivalent_language_code_is_read():
    translator = Translator("services:raise_connection_error")
    recipe = translator.build_recipe(["no", "en"])
    alias_step_name = translator.get_step_name(*recipe).replace("no-", "nb-")
    Cache(alias_step_name).add_outputs({"Hei.": TranslationOutput(["Hi."], [False], [0.0])})
    assert translator.translate_texts(["Hei."], recipe)[0].text == "Hi."


def test_unwritable_cache_still_serves_new_sentences(monkeypatch, caplog):
    Cache("pair").add_outputs(create_outputs("old"))
    original_touch = Path.touch

    def touch_outside_cache(path):
        if path.is_relative_to(Path("cache").absolute()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        original_touch(path)

    monkeypatch.setattr(Path, "touch", touch_outside_cache)
    cache = Cache("pair")
    cache.add_outputs(create_outputs("new"))
    assert cache.get_outputs(["old", "new"]) == create_outputs("old", "new")
    assert "v1/pair: Read-only file system" in caplog.text


def test_full_disk_error_names_the_cache(monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(InputError, match=r"v1/pair or .*No space left.*XNLI_TTA_CACHE"):
        Cache("pair").add_outputs(create_outputs("new"))
