"""Opens a checkpoint file, having verified it, and without running code from it."""

import io
import pickle
import zipfile
import zlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_interventions.errors import InterventionError

Checkpoint = str | PathLike[str] | Mapping[str, Any]
"""A Lightning checkpoint or a bare `state_dict`, or the path of either."""

_FOLDER_FLAG = 0x10
UNREADABLE = (pickle.UnpicklingError, AttributeError, EOFError, RuntimeError, TypeError, ValueError)

# These only hold data, so they are rebuilt. A NumPy learning rate, for one, is also in the optimizer's state.
_NUMPY_BUILDERS = (np.float64().__reduce__()[0], np.empty(0).__reduce__()[0])
_DATA_TYPES: list[Any] = [type(Path()), PurePosixPath, Namespace, SimpleNamespace, np.ndarray, np.dtype]
_DATA_TYPES += [*_NUMPY_BUILDERS, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}]


def read_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint as a dict that has a `state_dict`.

    Objects that only code could rebuild, such as a Hydra config among the hyperparameters, become placeholders.
    """
    content = checkpoint if isinstance(checkpoint, Mapping) else _load(Path(checkpoint).expanduser())
    return dict(content) if "state_dict" in content else {"state_dict": content}


def require_intact(path: Path) -> None:
    """torch.load ignores the file's checksums, so a flipped bit would load as a wrong weight."""
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip() and "a checksum fails"
            # No checksum covers this flag, and torch reads nothing into the tensor of an entry that has it.
            if any(entry.external_attr & _FOLDER_FLAG and not entry.is_dir() for entry in archive.infolist()):
                fault = "its index is wrong"
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InterventionError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        fault = str(error)
    if fault:
        raise InterventionError(
            f"The checkpoint {path} is damaged ({fault}), or torch.save did not write it; it was left as it is."
        )


class _Placeholder:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


_NO_TENSOR = (_Placeholder, np.ndarray, np.generic, Namespace, SimpleNamespace, PurePosixPath, Path)


class _DictPlaceholder:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        items: Any = OrderedDict()  # torch sets items on no other subclass of dict
        items.stands_in = _DictPlaceholder
        return items


class _PlaceholderSearch(pickle.Pickler):
    """Pickling visits everything that an object holds."""

    has_found = False

    def persistent_id(self, value: Any) -> str | None:
        is_placeholder = isinstance(value, _Placeholder) or value is _Placeholder or value is _DictPlaceholder
        self.has_found |= is_placeholder
        return "skipped" if is_placeholder or isinstance(value, torch.Tensor) else None


def holds_placeholder(value: Any) -> bool:
    (search := _PlaceholderSearch(io.BytesIO())).dump(value)
    return search.has_found


def load_with_placeholders(path: Path, map_location: Any = "cpu") -> Any:
    """Raises one of `UNREADABLE` if even placeholders will not do."""
    known = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in _DATA_TYPES}
    allowed: list[Any] = [(kind, name) for name, kind in known.items()]
    for name in set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - known.keys():
        allowed.append((_DictPlaceholder if name.lower().endswith("dict") else _Placeholder, name))
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location=map_location, weights_only=True)


def _load(path: Path) -> Mapping[str, Any]:
    # Before torch 1.6 a file was a bare pickle, with no checksums. Many published weights still are.
    if not (is_bare := path.is_file() and _first_bytes(path) == pickle.PROTO + b"\x02"):
        require_intact(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True) if is_bare else load_with_placeholders(path)
    except UNREADABLE as error:
        raise InterventionError(
            f"{path} is damaged, or cannot be read without running code from it. If you trust the file, "
            "pass torch.load(path, weights_only=False) in place of its path."
        ) from error
    tensors = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(tensors, Mapping) or any(isinstance(value, _NO_TENSOR) for value in tensors.values()):
        raise InterventionError(f"{path} holds neither a Lightning checkpoint nor a state_dict of plain tensors.")
    return content


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2)
