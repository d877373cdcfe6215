"""The errors that the command line shows as a sentence, with no traceback."""

import errno

# Every command's exit statuses.
EXIT_FAILED = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
EXIT_TERMINATED = 143


class InterventionError(ValueError):
    """A request that cannot be served. The message names the cause and what to do instead."""


class NewerFormatError(InterventionError):
    """A later release stored the file."""


class UnsupportedVersionError(InterventionError):
    """The installed Lightning, torch or Hydra lacks something that this release relies on."""


def explanation(error: Exception) -> str | None:
    """One sentence, if the request or the machine is the cause. None if it may be a bug, which needs its traceback."""
    if isinstance(error, InterventionError):
        return str(error)
    # torch has an error type for a GPU's memory, but only a message for the CPU's.
    is_from_torch = type(error).__name__ == "OutOfMemoryError" or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in ("allocate memory", "bad_alloc"))
    )
    if is_from_torch or isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "The memory ran out: ask for a smaller model, batch or data set, or allow the job more memory."
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno == errno.ENOSPC):
        return f"{error.filename or 'Cannot write'}: {error.strerror}."
    return None
