"""Keeps credentials out of whatever is stored or shown. Everything of that kind passes through `redact`."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

Value = TypeVar("Value")

HIDDEN = "***"
# A shorter credential is hidden under its own key only: elsewhere, the same few characters are a coincidence.
MIN_LENGTH_IN_TEXT = 6

_CREDENTIAL_NAME = re.compile(
    r"(api|access|secret|private|auth|license)[_-]?(key|token)|secret|passw(or)?d|passphrase|credential|webhook"
    r"|authorization|cookie|^(key|token|auth|pass|pwd|dsn|sig|signature)$",
    re.IGNORECASE,
)
# These also end ordinary names, such as `batch_key` and `pad_token`.
_DOUBTFUL_NAME = re.compile(r"(key|token|auth|pass|pwd)s?$", re.IGNORECASE)
_URL_NAME = re.compile(r"(url|uri|endpoint)s?$", re.IGNORECASE)
_URL = re.compile(
    r"(?<=\w://)(?:(?P<user>[^\s/:]+:(?!\d+[/?])[^\s,'\"]*|[^\s/]*)@)?"  # people do not escape a `/` in a password
    r"(?P<place>[^\s?]*)(?P<query>\?[^\s'\"]*[^\s'\".,:;)\]])?"
)
# One `name=value` or `name: value` within a longer text, such as a connection string or a header.
_SETTING = re.compile(
    r"""(?<![^\s;,{'"])(?<!\$\{)(?P<before>(?P<name>[\w-]+)['"]?\s*[=:]\s*(?P<quote>['"])?)"""
    r"(?P<value>(?(quote)(?:\\.|(?!(?P=quote)).)*|(?:\{[^}]*\}|.+?(?=[;&]\s*(?:[A-Z]\w* )*\w+=|[\s,]\w+\s*=|;?$))))",
    re.MULTILINE,
)

# What this process has met: (kind, value). A kind is one of the two below, or the key that took an environment value.
_known: set[tuple[str, str]] = set()
_CERTAIN, _POSSIBLE = "=certain", "=possible"


def redact(value: Value) -> Value:
    """A config, a URL or a message, with its credentials replaced by `***`.

    A credential is:

    - a URL's password or token, the values of its query and, under a key such as `url`, its path;
    - a value whose key or environment variable says so, such as `api_key` or `HF_TOKEN`;
    - such a value within an argument of an object with a `_target_`, as in `host=db password=...`;
    - text that an object with a `_target_` takes from the environment, unless it is a path;
    - any of those that this process has met, wherever it appears again, even stripped, escaped or URL-quoted.

    Where a hidden value may be an ordinary setting that affects the result, `***` is followed by a slow hash of it,
    so that two such runs still differ. Do not pass users' data, whose keys may be called anything.
    """
    return _redacted(value)


def redact_override(override: str) -> str:
    """The same for a `key=value` argument, even one that Hydra cannot read."""
    key, equals, value = override.partition("=")
    override = key + equals + _redacted(value, ("url",) if _URL_NAME.search(key) else ())
    for name in re.finditer(r"([\w-]+)\s*[=:]\s*", override):
        rest = override[name.end() :]
        if rest and _is_credential(name[1].lstrip("-"), rest):
            return redact(override[: name.end()]) + _hide(rest.strip("'\"{}"), _CERTAIN)
    return redact(override)


def note_from_environment(key: str, value: str) -> None:
    """Tell `redact` that a config's `key` (its last part) took `value` from the environment."""
    _known.add((key, value))


def note_variables(variables: Mapping[str, str]) -> None:
    """Tell `redact` of those environment variables whose names say that they are credentials."""
    for name, content in variables.items():
        if _is_credential(name, content) and _looks_random(content) and not _is_path(content):
            _hide(content, _CERTAIN)


def known_credentials() -> list[tuple[str, str]]:
    """What another process must `learn_credentials` in order to redact as this one does."""
    return list(_known)


def learn_credentials(known: list[tuple[str, str]]) -> None:
    _known.update((kind, value) for kind, value in known)


def _redacted(value: Any, keys: tuple[str, ...] = (), start: int | None = None) -> Any:
    """`keys` lead to `value`. Those from `start` on lie within the nearest object that has a `_target_`."""
    if isinstance(value, dict):
        start = len(keys) if "_target_" in value else start
        return {key: _redacted(item, (*keys, str(key)), start) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, keys, start) for item in value]
    if type(value) not in (str, int) or value == "" or keys[-1:] == ("_target_",):
        return value
    is_argument, name = start is not None, keys[-1] if keys else ""
    affects_result = is_argument and keys[0] != "logger"
    if any(map(_CREDENTIAL_NAME.search, keys[start:])):
        may_be_setting = affects_result and _DOUBTFUL_NAME.fullmatch(name) and not _looks_random(str(value))
        return _hide(str(value), _POSSIBLE if may_be_setting else _CERTAIN, affects_result)
    if isinstance(value, int):
        return value
    if is_argument and ((name, value) in _known or _is_credential(name, value)) and not _is_path(value):
        return _hide(value, _POSSIBLE, affects_result)
    value = _URL.sub(lambda url: _without_credentials(url, affects_result, bool(_URL_NAME.search(name))), value)
    if is_argument and not _is_path(value):
        value = _SETTING.sub(lambda it: it["before"] + _redacted(it["value"], (*keys, it["name"]), start), value)
    # An ordinary key keeps its value, even if a logger took the same one from the environment or has it as a password.
    kinds = (_CERTAIN, _POSSIBLE) if is_argument or not keys else (_CERTAIN,)
    for secret in sorted((secret for kind, secret in tuple(_known) if kind in kinds), key=len, reverse=True):
        if not keys or _looks_random(secret):
            value = value.replace(secret, HIDDEN)
    return value


def _is_credential(name: str, value: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _looks_random(value)))


def is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.search(name) is not None


def _looks_random(value: str) -> bool:
    return len(value) >= 12 or (len(value) >= 8 and any(map(str.isdigit, value)))


def _is_path(value: str) -> bool:
    path = Path(value[:200])
    return value.startswith(("~/", "./", "../")) or (path.is_absolute() and Path(*path.parts[:2]).is_dir())


def _without_credentials(url: re.Match[str], affects_result: bool, hides_path: bool) -> str:
    def hide_value(parameter: re.Match[str]) -> str:
        name, value = parameter["name"] or "", parameter["value"]
        return name + _hide(value, _CERTAIN if _CREDENTIAL_NAME.search(name[:-1]) else _POSSIBLE, affects_result)

    user = _hide(url["user"].split(":", 1)[-1] or url["user"].rstrip(":"), _CERTAIN) + "@" if url["user"] else ""
    host, slash, path = url["place"].partition("/")
    if hides_path and host and path and not path.startswith(HIDDEN):
        for part in path.split("/"):
            if "." not in part or len(part) > 40:  # not a file's name
                _hide(part, _POSSIBLE)
        path = HIDDEN + _slow_hash(path) if affects_result else HIDDEN
    query = re.sub(r"(?<=[?&])(?P<name>[^=&]*=)?(?P<value>[^&]+)", hide_value, url["query"] or "")
    return user + host + slash + path + query


def _hide(secret: str, kind: str, affects_result: bool = False) -> str:
    if re.fullmatch(r"\*\*\*([0-9a-f]{8})?", secret):
        return secret
    if len(secret) >= MIN_LENGTH_IN_TEXT and (kind == _CERTAIN or _looks_random(secret)):
        _known.update((kind, spelling) for spelling in _spellings(secret))
    return HIDDEN + _slow_hash(secret) if affects_result and kind == _POSSIBLE else HIDDEN


def _spellings(secret: str) -> set[str]:
    """The forms in which an error message or a request may quote `secret`."""
    found = {unquote(secret), " ".join(secret.split()), *filter(_looks_random, map(str.strip, secret.splitlines()))}
    for text in (secret, secret.strip()):
        raw = text.encode(errors="replace")
        found |= {text, repr(text)[1:-1], json.dumps(text)[1:-1], repr(raw)[2:-1]}
        found |= {repr(text.encode("latin-1", "replace"))[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return {spelling for spelling in found if len(spelling) >= MIN_LENGTH_IN_TEXT}


@cache
def _slow_hash(secret: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"lightning-interventions", 100_000).hex()[:8]
