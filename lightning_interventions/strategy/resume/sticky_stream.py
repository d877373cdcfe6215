"""Some streams, such as Hugging Face's, begin every later epoch at the state that they were last given."""

from typing import Any

from .fingerprints import Fingerprint
from .loader_state import LoaderGroup, load_states, state_of


class StickyStream:
    """Create it once the stream has been given a state and has yielded one batch."""

    def __init__(self, group: LoaderGroup, fresh_states: list[Any]) -> None:
        self._group, self._fresh_states = group, fresh_states
        self._after_first_batch = self._fingerprint()

    @property
    def is_stuck(self) -> bool:
        """Ask after the first batch of a later epoch. Other streams let go of a state when they reach their end."""
        return self._fingerprint() == self._after_first_batch

    def release(self) -> None:
        load_states(self._group.changeable, self._fresh_states)

    def _fingerprint(self) -> str:
        return str(Fingerprint(list(map(state_of, self._group.changeable))))
