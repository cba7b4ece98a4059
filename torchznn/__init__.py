"""Neural dynamics in PyTorch. The public names are listed in `__init__.pyi` and load on first use."""

import lazy_loader

# These register the methods "collocation" and "radau" with torchdiffeq.
import torchznn.core.ode.collocation.method
import torchznn.core.ode.radau  # noqa: F401

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
