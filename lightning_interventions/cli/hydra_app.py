"""Runs a verb under Hydra, with Hydra's complaints turned into one sentence each."""

import os
import re
import sys
from collections.abc import Callable
from difflib import get_close_matches
from unittest.mock import patch

import hydra
import yaml
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lightning_interventions.errors import EXIT_FAILED, InterventionError
from lightning_interventions.experiments.common.checks import EXPERIMENT_HEADER, Config
from lightning_interventions.experiments.common.command import Command
from lightning_interventions.experiments.common.hydra_values import resolved
from lightning_interventions.experiments.sweep.job import Task
from lightning_interventions.experiments.sweep.sweep import Sweep

from .overrides import options_first, quote_paths

CONFIG_PACKAGE = "lightning_interventions.conf"


def run_command(command: Command, arguments: list[str]) -> None:
    def check(values: Config) -> None:
        command.config.parse(values)

    run_with_hydra(command.name, arguments, check, lambda values: command.run(command.config.parse(values)))


def run_with_hydra(
    config_name: str,
    arguments: list[str],
    check: Callable[[Config], None],
    task: Task,
    sweep: Sweep | None = None,
) -> None:
    """Call `check` with every job's config, and only then `task` with each.

    It exits with a status other than 0 if a job failed. `sweep` takes the place of the usual one.
    """
    typed, sweep = sys.argv, sweep or Sweep(check, task)
    is_sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    arguments = quote_paths(options_first(arguments), is_sweep)

    @hydra.main(f"pkg://{CONFIG_PACKAGE}", config_name, version_base="1.3")
    def lone_job(config: DictConfig) -> None:
        try:
            check(values := resolved(config))
            with patch.object(sys, "argv", typed):  # DDP starts its other ranks from the command as typed
                outcome = task(values)
        except InterventionError as error:
            raise _Refused from error
        if outcome and outcome.state == "failed":
            sys.exit(EXIT_FAILED)

    # Hydra reads only sys.argv, and reports errors itself unless this variable is set.
    had_variable = "HYDRA_FULL_ERROR" in os.environ
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")
    try:
        with (
            patch.object(sys, "argv", [typed[0], *arguments]),
            patch.object(Plugins, "instantiate_sweeper", sweep.attach),
        ):
            lone_job()
    except _Refused as refused:
        raise InterventionError(str(refused.__cause__)) from refused
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise InterventionError(_sentence(error, config_name)) from error
    except ValueError as error:
        if "Config group override" not in str(error):
            raise
        raise InterventionError(
            "A group, such as hardware or data, cannot be null: name one of its choices."
        ) from error
    finally:
        if not had_variable:
            del os.environ["HYDRA_FULL_ERROR"]
    if sweep.status:
        sys.exit(sweep.status)


class _Refused(BaseException):
    """Passes Hydra, which would print the job's overrides above any ordinary exception."""


def _sentence(error: Exception, config_name: str) -> str:
    message = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        return f"Unknown {group} {choice!r}: choose one of {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override!r}: write key=value, and quote a value that has special characters."
    if isinstance(error, UnicodeDecodeError):
        return f"A config file is not UTF-8 ({message}): save it as UTF-8."
    if match := re.match(r"In '([^']+)': Could not override '[^']+@experiment", message):
        return f"Cannot apply {match[1]}: {EXPERIMENT_HEADER}."
    if match := re.match(r"Could not override '([^']+)'", message):
        return _unknown_key(match[1], config_name)
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{match[1]} is a list: add -m to sweep over it."
    return " ".join(message.partition("Config search path")[0].split())


def _unknown_key(key: str, config_name: str) -> str:
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        known = [*map(str, hydra.compose(config_name)), "experiment"]
    group = key.partition(".")[0]
    if group in known:
        return f"Unknown key {key!r} for this choice of {group}: add --help to the command to see its keys."
    return f"Unknown key {key!r}: choose from {', '.join(get_close_matches(key, known) or known)}."
