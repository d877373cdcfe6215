"""Putting noise at a model's sites, for a run or for one stress test."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from lightning_interventions.arguments import require_number
from lightning_interventions.layers.names import Patterns, as_patterns
from lightning_interventions.layers.structure import mark_restructured

from .hook_points import close_neutral_sites, find_hook_points, open_sites
from .noise import SiteNoise


@contextmanager
def noisy_hook_points(model: nn.Module, patterns: Sequence[str] | None) -> Iterator[list[SiteNoise]]:
    """Attach a source of noise to each site. It is silent until its `begin`."""
    modules = find_hook_points(model, patterns)
    sources = [SiteNoise(name) for name in modules]
    sites = open_sites(modules.values())
    for site, source in zip(sites, sources, strict=True):
        site.noise += (source.handle,)
    mark_restructured()
    try:
        yield sources
    finally:
        for site, source in zip(sites, sources, strict=True):
            site.noise = tuple(handle for handle in site.noise if handle != source.handle)
        mark_restructured()
        close_neutral_sites(model)


@contextmanager
def stress(model: nn.Module, sigma: float, *, seed: int = 0, sites: Patterns = None) -> Iterator[None]:
    """Add noise of deviation `sigma` at the model's sites inside the block, in evaluation mode too.

    Each forward pass gets new draws. Models with the same site names, given the same batches and `seed`, meet
    the same standard normal draws at any `sigma`.
    """
    sigma = require_number("sigma", sigma)
    with noisy_hook_points(model, as_patterns("sites", sites)) as sources:
        for source in sources:
            source.begin(sigma, seed, "evaluation")
        yield
