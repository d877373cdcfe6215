"""The `interventions` command. Nothing here imports torch."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from lightning_interventions import __version__
from lightning_interventions.errors import EXIT_ERROR, EXIT_INTERRUPTED, InterventionError
from lightning_interventions.experiments.common.command import COMMAND_NAMES, load_command

VERBS = {
    "train": "train a ResNet under a learning rule",
    "study": "compare regrowth, noise and modulation under declared budgets",
    "panel": "run the 60-cell protocol, or an exploratory panel, and its gate",
    "gate": "judge a panel's records",
    "quantum": "run a task or a study on a quantum stochastic network",
    "repair": "repair a finite machine from traces",
    "controller": "fit the repair controller and its controls, and compare them",
    "report": "write the HTML page and figures of any folder of results",
}


def main(arguments: Sequence[str] | None = None) -> None:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if verb in ("-h", "--help"):
            verbs = "\n".join(f"  {name:12}{purpose}" for name, purpose in VERBS.items())
            print(f"usage: interventions VERB [key=value ...]\n\n{verbs}\n\nAdd --help to a verb for its keys.")
        elif verb == "--version":
            print(__version__)
        elif verb in COMMAND_NAMES and find_spec(f"lightning_interventions.experiments.{verb}.command"):
            from .hydra_app import run_command

            run_command(load_command(verb), rest)
        elif verb in VERBS:
            import_module(f".{verb}", __name__).main(rest)
        else:
            raise InterventionError(f"Unknown command {verb!r}: choose from {', '.join(VERBS)}.")
    except InterventionError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_ERROR)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(128 + signal.SIGPIPE)
