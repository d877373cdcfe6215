"""Values on their way into and out of Hydra."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from .identity import Values


def resolved(config: DictConfig) -> Values:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    values.pop("recipe_for", None)
    return values


@cache
def shipped_defaults(verb: str) -> Values:
    """The keys in the verb's own config file, without its groups."""
    with files("lightning_interventions.conf").joinpath(f"{verb}.yaml").open(encoding="utf-8") as file:
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
    return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}


def uninterpolated(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(text: str) -> str:
    """`text` as the value of an override."""
    return QuotedString(uninterpolated(text), Quote.single).with_quotes()
