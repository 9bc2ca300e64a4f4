"""Fast adversarial training on sampled subnetworks, and the attacks that check it.

A model takes N x C x H x W floats in [0, 1] and returns logits. The threat model is L-infinity.
"""

import lazy_loader

# __init__.pyi lists the names. They load on first use, so that a `Recipe` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
