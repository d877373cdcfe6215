"""The name patterns of `include`, `exclude` and `sites`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from lightning_interventions.errors import InterventionError

Patterns = str | Iterable[str] | None


def as_patterns(argument: str, value: Patterns) -> tuple[str, ...] | None:
    if value is None:
        return None
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InterventionError(f'`{argument}` takes name patterns, such as "encoder.*"; not {value!r}.')
    if not patterns and argument != "exclude":
        raise InterventionError(f"`{argument}` is empty, so it selects nothing. Omit it for the default.")
    return patterns


def plain_name(name: str) -> str:
    """`name` without the wrapper that `torch.compile` puts around a submodule."""
    return name.replace("_orig_mod.", "")


def is_named(name: str, pattern: str) -> bool:
    return fnmatchcase(plain_name(name), plain_name(pattern))


def lies_under(name: str, pattern: str) -> bool:
    """Whether `pattern` matches `name` or a module that contains it."""
    return is_named(name, pattern) or is_named(name, f"{pattern}.*")


def no_match(argument: str, pattern: str, names: list[str]) -> InterventionError:
    shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    return InterventionError(f"`{argument}` pattern {pattern!r} matches nothing. The names are: {shown}")
