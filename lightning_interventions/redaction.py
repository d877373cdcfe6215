"""Keeps credentials out of whatever is stored or shown. Everything of that kind passes through `redact`."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")

HIDDEN = "***"
# A shorter secret is hidden under its own key only: elsewhere, the same few characters are a coincidence.
MIN_LENGTH_IN_TEXT = 6

_CREDENTIAL_NAME = re.compile(
    r"(api|access|secret|private|auth|license)[_.-]?(key|token)|secret|passw(or)?d|passphrase|credential|webhook"
    r"|authorization|cookie|^(key|token|auth|pass|pwd|dsn|sig|signature)$",
    re.IGNORECASE,
)
# These also end ordinary names, such as `batch_key` and `pad_token`.
_DOUBTFUL_NAME = re.compile(r"(key|token|auth|pass|pwd)s?$", re.IGNORECASE)
_URL = re.compile(r"(?<=\w://)(?P<user>[^\s/]*@)?(?P<place>[^\s?]*)(?P<query>\?[^\s'\"]*[^\s'\".,:;)\]])?")

_from_environment: set[tuple[str, str]] = set()
_seen: set[str] = set()


def redact(value: Value) -> Value:
    """A config, a list of overrides, a URL or a message, with its credentials replaced by `***`.

    A credential is:

    - a URL's user, password and query values;
    - text under a key whose name says so, such as `api_key` or `password`;
    - text that an object with a `_target_` takes from the environment, unless it is a path;
    - in any other text, a credential that this process has already met in a config.

    Where a hidden value may be an ordinary setting that affects the result, its replacement ends in a slow hash of
    it, so that two such runs still differ. Do not pass users' data: its keys may be called anything.
    """
    return _redacted(value, (), is_argument=False)


def note_from_environment(key: str, value: str) -> None:
    """Tell `redact` that a config's `key` (its last part) took `value` from the environment."""
    _from_environment.add((key, value))


def is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.search(name) is not None


def _redacted(value: Any, keys: tuple[str, ...], is_argument: bool) -> Any:
    if isinstance(value, dict):
        is_argument = is_argument or "_target_" in value
        return {key: _redacted(item, (*keys, str(key)), is_argument) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, keys, is_argument) for item in value]
    if any(map(is_credential_name, keys)) and type(value) in (str, int) and value != "":
        return _hide(str(value), counts=False)
    if not isinstance(value, str) or value.startswith(HIDDEN):
        return value
    counts = is_argument and keys[0] != "logger"
    if is_argument and _may_be_credential(keys[-1], value):
        return _hide(value, counts)
    value = _URL.sub(lambda url: _without_credentials(url, counts), value)
    # An ordinary key keeps its value, although a logger may have taken the same one from the environment.
    for secret in sorted(_seen, key=len, reverse=True) if is_argument or not keys else ():
        value = value.replace(secret, HIDDEN)
    return value


def _may_be_credential(key: str, value: str) -> bool:
    if (key, value) in _from_environment:
        return key != "_target_" and not _is_path(value)
    looks_random = len(value) >= 16 or (len(value) >= 8 and re.search(r"\d", value) is not None)
    return looks_random and _DOUBTFUL_NAME.search(key) is not None


def _is_path(value: str) -> bool:
    path = Path(value)
    return value.startswith(("~/", "./", "../")) or (path.is_absolute() and Path(*path.parts[:2]).is_dir())


def _without_credentials(url: re.Match[str], counts: bool) -> str:
    def hide_value(parameter: re.Match[str]) -> str:
        name = parameter["name"] or ""
        return name + _hide(parameter["value"], counts and not is_credential_name(name.rstrip("=")))

    user = _hide(url["user"][:-1].split(":", 1)[-1], counts=False) + "@" if url["user"] else ""
    query = re.sub(r"(?<=[?&])(?P<name>[^=&]*=)?(?P<value>[^&]+)", hide_value, url["query"] or "")
    return user + url["place"] + query


def _hide(secret: str, counts: bool) -> str:
    if secret.startswith(HIDDEN):
        return secret
    if len(secret) >= MIN_LENGTH_IN_TEXT:
        _seen.add(secret)
    return HIDDEN + _slow_hash(secret) if counts else HIDDEN


@cache
def _slow_hash(secret: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"lightning-interventions", 100_000).hex()[:8]
