"""Budgets, certificates, matching and confidence bounds. The statistics import no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
