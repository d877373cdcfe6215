"""Runs a command that takes `key=value` arguments: once, as a sweep, or only to show its config."""

import argparse
import os
import string
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_interventions._compat.hydra import hydra_callbacks
from lightning_interventions.errors import EXIT_FAILED, InterventionError
from lightning_interventions.experiments.common.command import Command
from lightning_interventions.experiments.common.composition import Composer
from lightning_interventions.experiments.common.hydra_job import run_as_hydra_job
from lightning_interventions.experiments.common.hydra_values import job_environment, without_credentials
from lightning_interventions.redaction import note_variables, redact_override

from .overrides import quote_text


def run_command(command: Command, arguments: list[str]) -> int:
    """Returns the exit status."""
    # From here on, no message shows a credential that was typed or is in the environment.
    note_variables(os.environ)
    for argument in arguments:
        redact_override(argument)
    options = _parser(command).parse_intermixed_args(arguments)
    is_sweep = options.multirun or "hydra.mode=MULTIRUN" in options.overrides
    overrides = quote_text(options.overrides, command.config, is_sweep)
    composer = Composer(command, overrides, options.config_dir, options.config_name)
    if options.help or options.cfg:
        _show(composer, options)
        return 0
    if is_sweep or composer.main.hydra.mode == RunMode.MULTIRUN:
        from lightning_interventions.experiments.sweep.sweep import Sweep

        return command.run_sweep(Sweep(composer))
    return _run_once(command, composer)


def _parser(command: Command) -> argparse.ArgumentParser:
    """The options have the names that Hydra gives them."""
    parser = argparse.ArgumentParser(f"interventions {command.name}", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR")
    parser.add_argument("--config-name", "-cn", default=command.name, metavar="NAME")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--package", "-p", metavar="KEY")
    parser.add_argument("--resolve", action="store_true")
    return parser


def _run_once(command: Command, composer: Composer) -> int:
    config = composer.only_config()
    shown = without_credentials(composer.main)
    outcome = run_as_hydra_job(
        lambda: command.run(config), shown, job_environment(composer.main), hydra_callbacks(shown)
    )
    return EXIT_FAILED if outcome and outcome.state == "failed" else 0


def _show(composer: Composer, options: argparse.Namespace) -> None:
    with composer.explaining_errors():
        config = without_credentials(composer.main, resolve=options.resolve)
        keys = [str(key) for key in config if options.cfg == "all" or (key == "hydra") == (options.cfg == "hydra")]
        part: Any = OmegaConf.masked_copy(config, keys)
        if options.package and (part := OmegaConf.select(part, options.package)) is None:
            raise InterventionError(f"The config has no {options.package}.")
        text = OmegaConf.to_yaml(part) if OmegaConf.is_config(part) else str(part)
        print(_help(composer, config, text) if options.help else text.rstrip("\n"))


def _help(composer: Composer, config: DictConfig, keys: str) -> str:
    groups = sorted(group for group in config.hydra.runtime.choices if not group.startswith("hydra/"))
    choices = "".join(f"{group}: {', '.join(composer.choices(group))}\n" for group in groups)
    return string.Template(config.hydra.help.template).safe_substitute(APP_CONFIG_GROUPS=choices, CONFIG=keys)
