"""What a command prints shows no credential, and never fails for the terminal's encoding."""

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from lightning_interventions.redaction import redact


class SafeStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        self.stream.write(redact(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def safe_output(out: TextIO, error: TextIO) -> Iterator[None]:
    """Sends all that Python prints, also for users' code and other libraries, to these streams."""
    safe: Any = [stream and SafeStream(stream) for stream in (out, error)]  # a closed stream is None
    with redirect_stdout(safe[0]), redirect_stderr(safe[1]):
        yield
