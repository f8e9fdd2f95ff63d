"""A translator that works only while recording. Its bytes are part of the cache key."""

import os


def translate(texts, source, target):
    assert os.environ.get("RECORD_STORED_FORMATS"), "The cache is not warm."
    return [" ".join(word.removeprefix(source) for word in text.split()) for text in texts]
