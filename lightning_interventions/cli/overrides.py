"""Lets paths and URLs be typed as people do: Hydra's grammar rejects spaces, brackets, accents and `?` in them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_interventions.experiments.common.config import Section
from lightning_interventions.experiments.common.hydra_values import literal


def quote_text(overrides: list[str], config: type[Section], is_sweep: bool) -> list[str]:
    schema = config.model_json_schema()
    path_keys = set(_path_keys(schema, schema.get("$defs", {})))
    return [_quoted(override, path_keys, is_sweep) for override in overrides]


def _quoted(override: str, path_keys: set[str], is_sweep: bool) -> str:
    key, _, value = override.partition("=")
    is_url = re.match(r"\w+://", value) is not None
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not (key.lstrip("+") in path_keys or is_url) or value == "null" or is_quoted:
        return override
    is_list = is_sweep and not is_url and key not in ("out", "runs") and not Path(value).expanduser().exists()
    return f"{key}={','.join(map(literal, value.split(',') if is_list else [value]))}"


def _path_keys(schema: dict[str, Any], definitions: dict[str, Any], key: str = "") -> Iterator[str]:
    """The dotted keys whose type is `PathText`."""
    if schema.get("description") == "a path":
        yield key
    if "$ref" in schema:
        yield from _path_keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, key)
    for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _path_keys(member, definitions, key)
    for name, member in schema.get("properties", {}).items():
        yield from _path_keys(member, definitions, f"{key}.{name}".lstrip("."))
