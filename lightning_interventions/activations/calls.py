"""Numbering a site's calls, so that one which activation checkpointing repeats keeps its number."""

import torch
from torch import Tensor

from lightning_interventions.errors import InterventionError

_SAMPLE_SIZE = 256
# A prime, so that the sample does not fall into step with rows or channels.
_SAMPLE_STRIDE = 2_147_483_647


class Calls:
    """The backward pass repeats only some calls, and in any order, so a repeat is recognised by its values."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._count = 0
        self._samples: dict[torch.Size, dict[int, Tensor]] = {}

    def number(self, values: Tensor, may_repeat: bool) -> int:
        if torch._C._current_graph_task_id() != -1 and values.shape in self._samples:
            return self._repeated(values)
        if may_repeat and values.numel():
            self._samples.setdefault(values.shape, {})[self._count] = _sample(values)
        self._count += 1
        return self._count - 1

    def _repeated(self, values: Tensor) -> int:
        numbers, samples = zip(*self._samples[values.shape].items(), strict=True)
        if len(numbers) == 1:
            return numbers[0]
        # The nearest, not an equal one: a GPU or a compiler may round the repeat differently.
        distances = (torch.stack(samples) - _sample(values)).abs().sum(1).cpu()
        if int((distances == distances.min()).sum()) > 1:
            raise InterventionError(
                f"{self._site} met the same values twice in one step, so activation checkpointing cannot repeat "
                "its noise. Make the two passes as one batch, or leave this module out of `sites`."
            )
        return numbers[int(distances.argmin())]


def _sample(values: Tensor) -> Tensor:
    positions = torch.arange(0, _SAMPLE_SIZE * _SAMPLE_STRIDE, _SAMPLE_STRIDE, device=values.device)
    values, positions = values.detach(), positions % values.numel()
    # `take` spares a copy of a channels-last tensor, but Apple's GPUs lack it.
    return (values.flatten()[positions] if values.is_mps else values.take(positions)).float()
