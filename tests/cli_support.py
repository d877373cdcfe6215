"""The command line, in this process."""

from dataclasses import replace

from lightning_interventions.cli import main
from lightning_interventions.cli.keyed import run_command
from lightning_interventions.experiments.common.command import load_command


def run_main(*arguments):
    """The exit status."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code
    return 0


def jobs(*arguments, command="train"):
    """The config of each job that these arguments would run."""
    configs = []
    run_command(replace(load_command(command), run=configs.append), list(arguments))
    return configs
