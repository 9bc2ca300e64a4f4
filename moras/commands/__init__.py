"""Each command as a plan, which has checked its input and can be costed or carried out."""

import lazy_loader

# __init__.pyi lists the names. They load on first use, so that --help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
