"""Ends a worker with the command that it works for. Imports no torch."""

import os
import threading
import time
from contextlib import suppress

import psutil

POLL_SECONDS = 0.25


def end_with(process: int) -> None:
    """A worker that outlived a killed command would keep its GPU and its folder from the next one."""
    threading.Thread(target=_watch, args=(process,), daemon=True).start()


def _watch(process: int) -> None:
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(process)
        while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os._exit(1)
