"""Removal of credentials from text that is printed, logged or stored."""

import os
import re
from typing import Any

REDACTION_MARKER = "***"
MIN_ENVIRONMENT_SECRET_LENGTH = 12  # shorter values, such as "true", would match ordinary words

_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(key|token|secret|password)$")
_SECRET_VALUE = r"""[^\s&#'"<>(),;}]+"""
# In each pattern, group 1 is preserved and the rest of the match is the secret.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # URL user information. The second branch accepts an unescaped "/" in a password, but not host:port/path.
        r"(://)(?:[^\s/]{1,2048}|[^\s/:@]{1,256}:(?!\d+/)[^\s@]{1,2048})(?=@)",
        r"(?i)([?&;][\w.-]{0,40}(?:key|token|secret|password|pwd|sig|signature|credential|auth|jwt)=)" + _SECRET_VALUE,
        r"""(?i)(authorization['"]?\s?[:=]\s?b?['"]?(?:bearer|basic|token|deepl-auth-key) )""" + _SECRET_VALUE,
        r"""(?i)((?:(?:api|auth|subscription)[_-]?key|access[_-]token)['"]?\s?[:=]\s?b?['"]?)""" + _SECRET_VALUE,
        r"""(?i)(['"](?:key|[\w-]{0,40}(?:password|secret|token))['"]\s?:\s?b?['"])""" + _SECRET_VALUE,
        r"""(?i)\b([\w-]{0,40}(?:password|secret|token)=b?['"]?)""" + _SECRET_VALUE,
        r"\b(sk-)[\w-]{16,}",
        r"\b((?:Bearer|DeepL-Auth-Key) )[\w.~+/=:-]{6,}",
        r"(?i)\b(bearer )(?=[a-z]{0,64}[\d_])[\w.~+/=:-]{6,}",
    )
]


def redact_secrets(text: str) -> str:
    """Replace URL user information, key and token parameters, bearer tokens and the environment's secrets by ***."""
    for name, value in os.environ.items():
        if len(value) >= MIN_ENVIRONMENT_SECRET_LENGTH and _SECRET_VARIABLE.search(name):
            text = text.replace(value, REDACTION_MARKER)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{REDACTION_MARKER}", text)
    return text


def redact_values(content: Any) -> Any:
    """Return a copy of nested dicts and lists with `redact_secrets` applied to every string, keys included."""
    if isinstance(content, str):
        return redact_secrets(content)
    if isinstance(content, dict):
        return {redact_values(key): redact_values(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [redact_values(item) for item in content]
    return content
