"""SGD whose learning rate may be a tensor on the device, as a CUDA graph needs."""

import torch
from torch import Tensor


class SGD(torch.optim.SGD):
    """torch's own reads such a rate on the host. Its fused form does not, but that fails if a
    skipped block gets its first gradient later than the others.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        if not isinstance(group["lr"], Tensor):
            super().step()
        elif weights := [weight for weight in group["params"] if weight.grad is not None]:
            gradients = [weight.grad for weight in weights]
            gradients = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])  # type: ignore[assignment]
            momenta = self.updated_momenta(weights, gradients, group["momentum"])
            torch._foreach_sub_(weights, torch._foreach_mul(momenta, group["lr"]))

    def updated_momenta(
        self, weights: list[Tensor], gradients: list[Tensor], momentum: float
    ) -> list[Tensor]:
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, gradients)
        return momenta
