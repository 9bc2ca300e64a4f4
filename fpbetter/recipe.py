"""Everything that decides how a network is trained. The command line's flags are made from it."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from fpbetter.threat import Norm, Threat

Share = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["auto", "fp32"]

# The authors' code leaves 0.5 on the true class of ten.
AUTHORS_LABEL_SMOOTHING = 0.556
PLAIN_DEFAULTS: dict[str, Any] = {
    "optimizer": "sgd",
    "averaging": 0.0,
    "ramp": 0.0,
    "noise": 1.0,
    "logit_penalty": 0.0,
}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "fp-better+": {"optimizer": "muon", "averaging": 0.9995, "ramp": 0.3, "noise": 2.0},
}
RATE_DROPS = {"steps": (100 / 110, 105 / 110), "thirds": (1 / 3, 2 / 3)}
PEAKS = {"triangular": (0.4, 0.4), "trapezoid": (0.15, 0.3)}  # from when to when


@dataclass(frozen=True, config=ConfigDict(use_attribute_docstrings=True, extra="forbid"))
class Recipe:
    """The defaults are FP-Better's for CIFAR-10. None leaves a field to the method."""

    method: str = "fp-better"
    """fp-better, fp-better+, standard, fgsm-rs, n-fgsm, pgd-K, fastadv+, fastadvw, free, yopo,
    fgsm-ga, fgsm-ckpt, fgsm-pgi, trades, awp, stochastic, dropout, ticket,
    linear-probe, or your own as module:function."""
    epsilon: Annotated[float, Field(ge=0)] = 8 / 255
    epochs: Annotated[int, Field(ge=1)] = 110
    """Passes over the training images."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Images in a training step."""
    learning_rate: Annotated[float, Field(gt=0)] = 0.1
    """The highest learning rate."""
    schedule: Literal["steps", "thirds", "triangular", "trapezoid"] = "steps"
    """steps cuts the rate tenfold twice near the end, thirds sooner; triangular rises and falls,
    and trapezoid rises sooner and holds."""
    momentum: Share = 0.9
    """The optimiser's momentum."""
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    """The weight decay of SGD and AdamW."""
    crop: bool = True
    """Shift training images at random."""
    flip: bool = True
    """Mirror training images at random."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Unless a preset sets it, 0.556 for fp-better's code variant and otherwise 0."""
    variant: Literal["code", "paper"] = "code"
    """FP-Better as in its authors' code, or as in their paper."""
    update: Literal["subnetwork", "whole"] = "subnetwork"
    """What FP-Better trains on the images that the subnetwork made."""
    p_min: Share = 0.5
    """The last block's chance of being kept, at the start."""
    mu: Share = 0.04
    """How much FP-Better's temporal rule raises p_min."""
    sampled_share: Share = 1.0
    """The share of the training, from its start, in which FP-Better skips blocks."""
    seed: int = 0
    spatial: bool = True
    """FP-Better keeps early blocks more often; otherwise all have the chance p_min."""
    step_size: Annotated[float, Field(gt=0, le=10)] | None = None
    """The size of the training attack's step, in epsilons. Default: the method's own."""
    replays: Annotated[int, Field(ge=1, le=100)] = 8
    """How often the method free replays a batch."""
    balance: bool = False
    """Draw each class equally often. Default: for your own images, if the classes are uneven."""
    precision: Precision = "auto"
    """auto trains and attacks in bf16 where the processor has it. Images are judged in fp32."""
    kernels: Literal["auto", "eager", "graphs", "compiled"] = "auto"
    """auto replays each training step as a CUDA graph where it can. compiled compiles blocks."""
    optimizer: Literal["sgd", "muon", "adamw"] | None = None
    """muon orthogonalises the convolutions' steps. Default: muon for fp-better+, and else sgd."""
    averaging: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The decay of a moving average of the weights, or 0 for none. Default: the method's own."""
    ramp: Share | None = None
    """The share of the training by which epsilon has risen from 0. Default: the method's own."""
    noise: Annotated[float, Field(ge=0, le=10)] | None = None
    """The radius of fp-better+'s random start, in epsilons."""
    logit_penalty: Annotated[float, Field(ge=0)] | None = None
    """The weight of fp-better+'s penalty on how far its step moves the logits."""
    project: bool | None = None
    """fp-better+ keeps its images within epsilon. Default: unless its noise is wider than that."""
    clean_share: Share = 0.0
    """The share of the training, from its start, in which fp-better+ trains on clean images."""
    shift: Annotated[int, Field(ge=1)] | None = None
    """How many pixels crop may shift an image by. Default: an eighth of its side."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """Train for this many steps instead of whole epochs."""
    validations: Annotated[int, Field(ge=0)] = 0
    """Validate only this many epochs, evenly spaced up to the last. 0 validates every epoch."""
    clean_weight: Annotated[float, Field(ge=0)] = 0.0
    """The best epoch has the highest accuracy under PGD-10 plus this times its clean accuracy."""
    zoom: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Train on random crops whose side is at least this share of the image's. 1 crops nothing."""
    turn: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The most degrees by which those crops are turned."""
    jitter: Share = 0.0
    """The most by which each image's brightness, contrast and saturation change, as a share."""
    recover: bool = False
    """If single-step training collapses, go back to the best epoch and continue with PGD-7."""
    fit_head: bool = False
    """Fit the last linear layer to the network's features before the first step."""
    teacher_weight: Share = 0.7
    """With a teacher, the share of each label that comes from the teacher's answer."""
    extra_share: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The share of each batch that comes from the extra images, if there are any."""
    norm: Norm = "linf"

    def __post_init__(self) -> None:
        Threat(self.norm, self.epsilon)  # which checks their range

    @cached_property
    def resolved(self) -> "Recipe":
        """With the method's defaults filled in. To change the method, start from the original."""
        defaults = PLAIN_DEFAULTS | METHOD_DEFAULTS.get(self.method, {})
        defaults["label_smoothing"] = self.smoothing
        return replace(self, **{n: v for n, v in defaults.items() if getattr(self, n) is None})

    @property
    def smoothing(self) -> float:
        if self.label_smoothing is not None:
            return self.label_smoothing
        follows_authors = self.method == "fp-better" and self.variant == "code"
        return AUTHORS_LABEL_SMOOTHING if follows_authors else 0.0

    @property
    def samples_subnetworks(self) -> bool:
        return self.method in ("fp-better", "fp-better+")

    @property
    def warps(self) -> bool:
        return self.zoom < 1 or self.turn > 0

    @property
    def claims_robustness(self) -> bool:
        """Standard training does not, so it is judged on clean images and cannot collapse."""
        return self.method not in ("standard", "linear-probe")

    @property
    def validation_attacks(self) -> tuple[str, ...]:
        return ("fgsm", "pgd-10") if self.claims_robustness else ()

    @property
    def threat(self) -> Threat:
        return Threat(self.norm, self.epsilon)

    def threat_at(self, progress: float) -> Threat:
        start = self.clean_share if self.method == "fp-better+" else 0
        end = self.resolved.ramp or 0
        if progress >= end or end <= start:
            return self.threat
        return self.threat.scaled(max(0, progress - start) / (end - start))

    def rate_at(self, progress: float) -> float:
        """The learning rate when `progress`, from 0 to 1, of the training is done."""
        rate = self.learning_rate
        if self.schedule in RATE_DROPS:
            return rate * 0.1 ** sum(progress >= share for share in RATE_DROPS[self.schedule])
        start, end = PEAKS[self.schedule]
        if progress < start:
            return rate / start * progress
        return max(0.0, rate - rate / (1 - end) * max(0, progress - end))
