"""A network's last linear layer: replacing it, and fitting it to the features before it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.images import AnyImages, at_size
from fpbetter.runtime import device_of, evaluating

MAX_IMAGES, BATCH, ITERATIONS = 5000, 32, 100
PENALTY = 1.5  # on the squared weights, against the summed loss


def head_of(model: nn.Module) -> nn.Linear | nn.Conv2d:
    """The last linear layer or 1 x 1 convolution."""
    for layer in reversed(list(model.modules())):
        is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
        if isinstance(layer, nn.Linear | nn.Conv2d) and (is_pointwise or layer.weight.ndim == 2):
            return layer
    raise ValueError("the network has no linear layer that could be its head")


def resize_head(model: nn.Module, classes: int) -> None:
    """Gives the head a new weight for each class, unless it has that many outputs already."""
    head = head_of(model)
    if len(head.weight) != classes:
        new = nn.Linear(head.weight.shape[1], classes)
        head.weight = nn.Parameter(new.weight.detach().view(classes, *head.weight.shape[1:]))
        head.bias = new.bias
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)


def fit_head(model: nn.Module, images: AnyImages, size: Sequence[int]) -> None:
    """Logistic regression on clean images, in which each class counts alike.

    Without it, the first gradients of a new head would wreck pretrained features.
    """
    head, device, images = head_of(model), device_of(model), images[:MAX_IMAGES]
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, x: seen.append(x[0])), evaluating(model, 0):
        for start in range(0, len(images), BATCH):
            model(at_size(images[start : start + BATCH].to(device).floats(), size))
    features, labels = torch.cat(seen).detach(), images.labels.to(device, torch.int64)
    features = features.mean((2, 3)) if isinstance(head, nn.Conv2d) else features
    counts = labels.bincount(minlength=len(head.weight)).clamp(min=1)
    fitted = nn.Linear(features.shape[1], len(counts), head.bias is not None, device)
    for weight in fitted.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.LBFGS(
        fitted.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = PENALTY / len(labels) * fitted.weight.square().sum()
        value = F.cross_entropy(fitted(features), labels, 1 / counts) + penalty
        value.backward()
        return value

    optimizer.step(loss)
    head.load_state_dict({n: t.view_as(getattr(head, n)) for n, t in fitted.state_dict().items()})
