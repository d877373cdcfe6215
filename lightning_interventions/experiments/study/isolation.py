"""Keeps one piece of a study's work from affecting another, or the caller."""

import random
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from lightning_interventions.reproducibility.preserve import random_state, set_random_state
from lightning_interventions.reproducibility.streams import StreamName, stream_seed
from lightning_interventions.strategy.resume.signals import Interrupted


@contextmanager
def seeded(seed: int, name: StreamName, *position: str) -> Iterator[None]:
    """A user's model and loaders draw from the global generators, so those become a named stream for the block."""
    before, value = random_state(), stream_seed(seed, name, *position)
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.manual_seed(value)
    try:
        yield
    finally:
        set_random_state(before)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """A study resumes at a whole candidate, so a signal need not wait for the strategy to save a checkpoint."""

    def stop(number: int, frame: Any) -> None:
        raise Interrupted(number)

    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        yield
