"""Tells captured graphs when a model's Python structure has changed under them."""

_version = 0


def structure_version() -> int:
    return _version


def mark_restructured() -> None:
    """Call after changing what a forward pass executes, or replacing a tensor that it reads.

    A change to a tensor's values, made in place, needs no call.
    """
    global _version
    _version += 1
