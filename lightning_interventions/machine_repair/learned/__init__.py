"""The lattice of a soft machine, the controller that reads it, its controls, and the leak audit. These need torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
