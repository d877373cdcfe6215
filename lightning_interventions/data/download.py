"""A download that gives up within seconds where there is no network."""

import hashlib
import queue
import threading
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from tqdm import tqdm

from lightning_interventions.console import logger
from lightning_interventions.files import atomic_write

CONNECT_SECONDS = 8
STALL_SECONDS = 60


def download(url: str, target: Path, md5: str) -> None:
    """`target` appears whole and verified, or `DownloadError` says why not."""
    logger.info(f"Downloading {url} to {target}")
    checksum = hashlib.md5(usedforsecurity=False)
    with _connect(url) as response:
        progress = tqdm(total=response.length, unit="B", unit_scale=True, disable=None)
        with progress, atomic_write(target) as file:
            try:
                while chunk := response.read(2**20):
                    file.write(chunk)
                    checksum.update(chunk)
                    progress.update(len(chunk))
            except (ConnectionError, TimeoutError, HTTPException) as error:
                raise DownloadError(error) from error
            if checksum.hexdigest() != md5:
                raise DownloadError("what arrived has the wrong MD5")


class DownloadError(Exception):
    """The network's fault, as opposed to the disk's."""


def _connect(url: str) -> Any:
    # On a thread, since no socket timeout covers a name lookup that hangs.
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(urlopen(url, timeout=STALL_SECONDS))
        except (OSError, HTTPException, ValueError) as error:
            outcome.put(DownloadError(getattr(error, "reason", error)))

    threading.Thread(target=attempt, daemon=True).start()
    try:
        response = outcome.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        raise DownloadError(f"no answer in {CONNECT_SECONDS} seconds") from None
    if isinstance(response, DownloadError):
        raise response
    return response
