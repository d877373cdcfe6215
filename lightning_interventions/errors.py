"""The error that the command line shows as a sentence, with no traceback."""

# Every verb's exit statuses.
EXIT_FAILED = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


class InterventionError(ValueError):
    """A request that cannot be served. The message names the cause and what to do instead."""


class NewerFormatError(InterventionError):
    """A later release stored the file."""


class UnsupportedVersionError(InterventionError):
    """The installed Lightning, torch or Hydra lacks something that this release relies on."""
