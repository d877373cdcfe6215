"""Repairs a finite-state machine from traces of the real system.

`files` reads what users bring, `solver` proves what the traces determine, and `account` explains the result.
`learned` holds the neural controller, and is the only part that needs torch. `synthetic` makes problems for it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
