"""Most of AutoAttack's passes need no gradient, and on a CPU onnxruntime runs those faster."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

# Converting takes seconds, so it waits until an attack has shown that it will go on.
VALUES_BEFORE_CONVERTING = 10_000_000


class Queried(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.values_seen = model, 0
        self.answer: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.answer and not x.requires_grad:
            return self.answer(x)
        logits: Tensor = self.model(x)
        if not x.requires_grad:
            self.values_seen += x.numel()
            if self.values_seen >= VALUES_BEFORE_CONVERTING:
                self.answer = self._converted(x, logits)
        return logits

    def _converted(self, x: Tensor, logits: Tensor) -> Callable[[Tensor], Tensor]:
        from search_spaces.converting import on_onnxruntime, to_onnx, to_program

        with (
            suppress(Exception),
            torch.random.fork_rng(devices=[]),
        ):  # a user's space may not export
            answer = on_onnxruntime(to_onnx(to_program(self.model, tuple(x.shape[1:])), {}))
            if torch.allclose(answer(x), logits, rtol=1e-4, atol=1e-4):
                return answer
        return self.model.forward
