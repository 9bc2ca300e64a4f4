"""Fast adversarial training on sampled subnetworks, and the attacks that check it.

A model takes N x C x H x W floats in [0, 1] and returns logits. The threat model is L-infinity.
"""

from fpbetter.attacks import Attack, NonFiniteError, named_attack, perturb
from fpbetter.blocks import SkippableBlock
from fpbetter.fitness import Scores, validate
from fpbetter.images import Images, Stream
from fpbetter.methods.step import Step
from fpbetter.recipe import Recipe
from fpbetter.runtime import tune_process
from fpbetter.scoring import outcomes, transfer_images
from fpbetter.training import Epoch, Trainer, UnfitError, train

__all__ = [
    "Attack",
    "Epoch",
    "Images",
    "NonFiniteError",
    "Recipe",
    "Scores",
    "SkippableBlock",
    "Step",
    "Stream",
    "Trainer",
    "UnfitError",
    "named_attack",
    "outcomes",
    "perturb",
    "train",
    "transfer_images",
    "tune_process",
    "validate",
]
