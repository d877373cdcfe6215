"""Lets a command be typed as people do: Hydra's grammar rejects spaces, brackets and accents in a path."""

from pathlib import Path

from hydra._internal.utils import get_args_parser

from lightning_interventions.experiments.common.hydra_values import literal

TEXT_KEYS = {"out", "runs", "data.root", "data.url", "machine", "traces", "network.file", "prerequisites", "frozen"}


def options_first(arguments: list[str]) -> list[str]:
    """Hydra refuses an option, such as -m, that stands between two keys."""
    options = get_args_parser().parse_intermixed_args(arguments)
    keys = [word for word in arguments if word in options.overrides]
    return [word for word in arguments if word not in keys] + keys


def quote_paths(arguments: list[str], is_sweep: bool) -> list[str]:
    return [_quoted(argument, is_sweep) for argument in arguments]


def _quoted(argument: str, is_sweep: bool) -> str:
    key, _, value = argument.partition("=")
    is_already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in TEXT_KEYS or value == "null" or is_already_quoted:
        return argument
    is_list = is_sweep and key == "data.root" and not Path(value).expanduser().exists()
    return f"{key}={','.join(map(literal, value.split(',') if is_list else [value]))}"
