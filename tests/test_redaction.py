"""Redaction of credentials in messages and run records."""

from pathlib import Path

import pytest

from xnli_tta.core.config import dump_config
from xnli_tta.core.redaction import redact_secrets
from xnli_tta.runtime.runs import RunIdentity, find_conflict, lock_run_directory


@pytest.mark.parametrize(
    "template",
    [
        "https://{}@example.test/x",
        "GET /v2?q=a&key={} (timed out)",
        "https://example.test/?X-Amz-Signature={}&page=2",
        "url='https://example.test/?auth_key={}'",
        "{{'Authorization': 'Basic {}'}}",
        "Bearer {}",
        "x-api-key: {}",
        "{{'key': '{}', 'q': 'text'}}",
        '{{"client_secret": "{}"}}',
        "Client(token='{}')",
    ],
)
def test_only_the_secret_is_redacted(template):
    assert redact_secrets(template.format("SECRET")) == template.format("***")


@pytest.mark.parametrize("userinfo", ["user:SECRET", "user:SEC@RET", "user:SEC/RET"])
def test_url_passwords_are_redacted(userinfo):
    assert redact_secrets(f"https://{userinfo}@example.test/x") == "https://***@example.test/x"


@pytest.mark.parametrize("text", ["en@expert", "http://example.test:80/a@b?page=2", "the bearer of news", "key=value"])
def test_text_without_secrets_is_unchanged(text):
    assert redact_secrets(text) == text


def test_secret_environment_value_is_redacted(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "sk-0123456789abcdef")
    assert redact_secrets("Incorrect key sk-0123456789abcdef.") == "Incorrect key ***."


def test_redacted_run_record_remains_resumable():
    settings = {"archives": "https://user:SECRET@example.test/x"}
    identity = RunIdentity("tta-test", settings)
    with lock_run_directory(Path("out"), identity, dump_config({"data": settings}), overwrite=False):
        assert "SECRET" not in Path("out/run.json").read_text() + Path("out/config.yaml").read_text()
        assert find_conflict(Path("out"), identity) is None


def test_prefixed_api_key_is_redacted():
    assert redact_secrets("Incorrect API key provided: sk-" + "a1" * 12) == "Incorrect API key provided: sk-***"
