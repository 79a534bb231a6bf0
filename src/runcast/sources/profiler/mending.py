"""Mends the JSON of those releases of Kineto that print names and values without escaping them."""

import re

# Kineto starts each event's line so, and follows the name with its process, on the same line or the next.
_NAME = re.compile(r'^( *"ph": "\w", [^\n]{0,80}?"name": ")([^\n]*?)(",(?: "pid"| *\r?$))', re.MULTILINE)
_ESCAPE_OR_QUOTE = re.compile(r'\\["\\]|\\u[0-9a-fA-F]{4}|["\\]')
_ESCAPE = re.compile(r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|(\\)')
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f]")
_NO_VALUE = re.compile(r'(?<="): ?(?:N/A|-?inf|-?nan|-?Infinity|NaN)?(?=\s*(?:,\s*"|\}))')


def mended(text: str) -> str:
    """Covers quotes in names, the backslashes of Windows' paths, control characters, and values that are missing."""
    text = _NAME.sub(lambda match: match[1] + _ESCAPE_OR_QUOTE.sub(_escaped, match[2]) + match[3], text)
    text = _ESCAPE.sub(lambda match: "/" if match[1] else match[0], text)
    return _NO_VALUE.sub(": null", _CONTROL.sub(" ", text))


def _escaped(match: re.Match[str]) -> str:
    return match[0] if len(match[0]) > 1 else "\\" + match[0]
