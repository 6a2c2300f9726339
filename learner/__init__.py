"""Views, policies and training methods. The exports in __init__.pyi load lazily, since numba is slow to import."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
