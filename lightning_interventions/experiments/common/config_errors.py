"""Turns pydantic's complaint about a config into one plain sentence."""

import reprlib
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from lightning_interventions.errors import InterventionError

Schema = dict[str, Any]

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_NOUNS = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "string": "text"}
_short = reprlib.Repr()
_short.maxstring = 200


def explain(error: ValidationError, schema: Schema, values: Any) -> str:
    """`schema` is the config's JSON schema, and `values` is what was given."""
    # A misspelt key also leaves the right one missing.
    first = min(error.errors(), key=lambda each: each["type"] == "missing")
    if isinstance(cause := first.get("ctx", {}).get("error"), InterventionError):
        return str(cause)
    location = list(first["loc"])
    if first["type"].startswith("union_tag"):
        location.append(first["ctx"]["discriminator"].strip("'"))
    definitions = schema.get("$defs", {})
    keys: list[Any] = []
    for part in location:
        schema = _group(schema, definitions) or schema
        if tags := schema.get("discriminator", {}).get("mapping"):
            if part in tags:
                schema = {"$ref": tags[part]}
                continue
            schema = {"properties": {part: {"enum": list(tags)}}}
        if not isinstance(values, dict) or not {"properties", "additionalProperties"} & schema.keys():
            break  # the rest names an item of a list, or a member of a union
        if "_target_" in values and isinstance(schema.get("additionalProperties"), dict):
            group = ".".join(keys)
            return (
                f"{group} may hold several objects, so each needs a name: in its file, indent `_target_` and the "
                f"arguments under a line such as `mine:`, which gives {group}.mine._target_."
            )
        keys.append(str(part))
        known = schema.get("properties", {})
        if part not in values:
            return f"The config must set {'.'.join(keys)}."
        if not (schema := known.get(part) or schema.get("additionalProperties", {})):
            close = get_close_matches(str(part), known, n=1)
            advice = f"did you mean {'.'.join([*keys[:-1], *close])}?" if close else "add --help to see the keys."
            return f"Unknown key {'.'.join(keys)!r}, which would have no effect: {advice}"
        values = values[part]
    key = ".".join(keys) or "The config"
    sentence = f"{key} must be {_wanted(schema, definitions)}, not {_short.repr(values)}."
    if len(keys) == 1 and isinstance(values, str) and _group(schema, definitions):
        return f"{sentence} In a config file, a choice goes in the defaults list: `- override /{key}: {values}`."
    return sentence


def _group(schema: Schema, definitions: Schema) -> Schema | None:
    """The group of keys that `schema` describes or allows, if any."""
    if "$ref" in schema:
        return definitions[schema["$ref"].rpartition("/")[2]]
    if "discriminator" in schema or schema.get("type") == "object":
        return schema
    return next(filter(None, (_group(member, definitions) for member in schema.get("anyOf", ()))), None)


def _wanted(schema: Schema, definitions: Schema) -> str:
    if "description" in schema and "properties" not in schema:
        return schema["description"]
    if "anyOf" in schema:
        return ", or ".join(_wanted(member, definitions) for member in schema["anyOf"])
    if _group(schema, definitions):
        return "a group of keys"
    if "enum" in schema or "const" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}" if "enum" in schema else str(schema["const"])
    if (kind := schema.get("type", "a value")) == "array":
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        size = f" of {least} to {most} items" if most else " of one or more items" if least else ""
        repeats = " without repeats" if schema.get("uniqueItems") else ""
        return f"a list{size}{repeats}, each {_wanted(schema['items'], definitions)}"
    noun = _NOUNS.get(kind, kind)
    if "minimum" in schema and "maximum" in schema:
        return f"{noun} from {schema['minimum']} to {schema['maximum']:,}"
    bounds = " and ".join(f"{words} {schema[bound]}" for bound, words in _BOUNDS.items() if bound in schema)
    return f"{noun} {'of ' * bounds.startswith('at')}{bounds}".rstrip()
