"""The CombinedLoader and the fetcher through which Lightning draws training batches."""

from typing import Any

from lightning_fabric.utilities.data import sized_len

from .checks import private, require
from .interception import Around, Proceed, intercepted
from .namespaces import lightning_part


def require_fetching(trainer: Any) -> None:
    """Checks the names that `Fetching` uses, on a pair of examples, since a fit builds its own later."""
    combined = lightning_part(trainer, "utilities.combined_loader").CombinedLoader([range(1)], "max_size_cycle")
    require(iter(combined), "_mode", "_iterator.iterators", "_iterator._idx", "_iterator._consumed")
    fetchers = lightning_part(trainer, "loops.fetchers")
    require(private(fetchers, "_PrefetchDataFetcher")(), "fetched", "length", "prefetch_batches")
    fetcher = private(fetchers, "_DataLoaderIterDataFetcher")()
    private(fetcher, "setup")(combined)
    require(iter(fetcher), "iterator_wrapper")


class Fetching:
    """The training loaders that Lightning has just built."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop
        self._combined = trainer.fit_loop._combined_loader
        self._iterating_step = lightning_part(trainer, "loops.fetchers")._DataLoaderIterDataFetcher
        self.loaders: list[Any] = self._combined.flattened

    def intercept(self, *, start: Around, fetch: Around) -> Any:
        """A context manager. `fetch` gets a batch, its index and its loader's index."""
        return intercepted(self._combined, __iter__=start, __next__=fetch)

    def start_idle(self, start: Proceed) -> Any:
        """Lightning starts the loaders to learn their length. This gives it stand-ins, and leaves them untouched."""
        lengths = map(sized_len, self.loaders)
        self._combined.flattened = [iter(()) if length is None else range(length) for length in lengths]
        try:
            return start()
        finally:
            self._combined.flattened = self.loaders

    def restart(self, skipped: int) -> None:
        """Starts the loaders, which have placed themselves after `skipped` batches."""
        iter(self._loop._data_fetcher).fetched += skipped

    def start_loaders(self) -> None:
        """Starts them anew, unknown to the fetcher."""
        iter(self._combined)

    def next_batch(self) -> Any:
        fetcher = self._loop._data_fetcher
        return next(fetcher.iterator_wrapper if self._step_iterates else fetcher, [None])[0]

    def stop_workers(self) -> None:
        self._combined.reset()

    @property
    def lookahead(self) -> int:
        """How many batches Lightning fetches ahead, to see where loaders of unknown length end."""
        fetcher = self._loop._data_fetcher
        return 0 if self._step_iterates or fetcher.length is not None else fetcher.prefetch_batches

    @property
    def iterators(self) -> list[Any]:
        """Each loader's, which is replaced when the loader starts over within an epoch."""
        return list(self._combined._iterator.iterators)

    @property
    def cycled(self) -> list[bool]:
        """Whether each loader has run out in this epoch, in the mode that ends once all have."""
        return list(self._combined._iterator._consumed) if self._combined._mode == "max_size_cycle" else []

    def skip_to(self, index: int, cycled: list[bool]) -> None:
        """Tells the CombinedLoader, just started, where its loaders have placed themselves."""
        self._combined._iterator._idx = index
        if cycled:
            self._combined._iterator._consumed = list(cycled)

    @property
    def _step_iterates(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`, and fetches its own batches."""
        return isinstance(self._loop._data_fetcher, self._iterating_step)
