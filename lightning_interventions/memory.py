"""Refuses a job that cannot fit in memory, before it allocates anything."""

from quantum_ext.memory import available_memory, fits

from .errors import InterventionError

GIB = 2**30

__all__ = ["available_memory", "require_memory"]


def require_memory(needed: float, what: str, advice: str) -> None:
    """Raise unless `needed` bytes fit in what the machine, its cgroups and `ulimit` leave to this process.

    The error reads "`what` needs about 40.0 GiB of memory, but 7.5 GiB is free: `advice`."
    """
    if not fits(needed):
        raise InterventionError(
            f"{what} needs about {min(needed, 2**100) / GIB:,.1f} GiB of memory, "
            f"but {available_memory() / GIB:,.1f} GiB is free: {advice}."
        )
