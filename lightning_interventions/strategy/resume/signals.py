"""Turns SIGTERM and Ctrl-C into a request to stop at the next safe step."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupted(SystemExit):
    """Training has saved a checkpoint and stopped. The exit status is 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    def __init__(self) -> None:
        self.number = 0
        """The signal received, or 0."""

    @contextmanager
    def listening(self, users_handlers: Mapping[Any, Any]) -> Iterator[None]:
        """Takes over from Lightning's handlers, which save nothing and exit with 0.

        Handlers that the user had installed are still called.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(number: int, frame: FrameType | None) -> None:
            if number == self.number == signal.SIGINT:  # a second Ctrl-C does not wait
                raise KeyboardInterrupt
            self.number = number
            # The signal may also end a loader's workers, and torch would then raise in the middle of the step.
            before.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))
            handler = users_handlers.get(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, frame)

        before: dict[int, Any] = {}
        for number in (signal.SIGTERM, signal.SIGINT):
            before[number] = signal.signal(number, note)
        try:
            yield
        finally:
            for replaced, handler in before.items():
                signal.signal(replaced, handler)
