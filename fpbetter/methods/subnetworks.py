"""Single-step training on sampled subnetworks."""

from contextlib import nullcontext

from torch import Tensor
from torch.nn import functional as F

from fpbetter.methods.step import Step
from fpbetter.recipe import Recipe
from fpbetter.runtime import frozen


def fp_better(step: Step) -> Tensor:
    """The inner loop of Algorithm 2 in Jia et al.; `Sampler.adapt` is its temporal rule."""
    with step.subnetwork():
        adversarial = step.attacked()
        if step.recipe.update == "subnetwork":
            return step.learn(step.logits(adversarial))
    return step.learn(step.logits(adversarial))


def _projects(recipe: Recipe) -> bool:
    """Noise beyond the ball only helps if it is not projected away."""
    return (recipe.resolved.noise or 0) <= 1 if recipe.project is None else recipe.project


def default_step_size(recipe: Recipe) -> float:
    return 1.0 if recipe.method == "fp-better+" and not _projects(recipe) else 1.25


def fp_better_plus(step: Step) -> Tensor:
    """Adds a wider start, and a penalty on how far the step moves the logits.

    Its optimiser, weight averaging and ramp of epsilon are the recipe's, and serve any method.
    """
    noise, weight = step.recipe.noise or 0, step.recipe.logit_penalty or 0
    with step.subnetwork():
        if step.progress < step.recipe.clean_share:  # such a step needs no attack pass
            return step.learn(step.logits(step.x))
        start = step.coarse_noise(noise).add_(step.x).clamp_(0, 1)
        with nullcontext() if weight else frozen(step.model):
            before, gradient = step.gradient_at(start, retain_graph=bool(weight))
        moved = step.ascent(gradient, default_step_size(step.recipe)).add_(start)
        after = step.logits(step.project(moved) if _projects(step.recipe) else moved.clamp_(0, 1))
    return step.learn(after, weight * F.mse_loss(after, before) if weight else 0)
