"""Every setting's type, default, help and check. Presets override many of these defaults."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _epsilon(value: Any) -> float:
    top, slash, bottom = str(value).partition("/")
    try:
        epsilon = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("give a number, or a fraction such as 8/255") from None
    if 1 <= epsilon < 255:
        raise ValueError(f"pixels lie in 0..1; did you mean {epsilon:g}/255?")
    if not 0 <= epsilon < 1:
        raise ValueError("must be at least 0 and below 1, such as 8/255")
    return epsilon


def _duration(value: Any) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) *([smhd]?)", str(value).strip())
    if not match:
        raise ValueError("give seconds, or a time such as 90m or 12h")
    return float(match[1]) * SECONDS[match[2]]


def _names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    names = (name.strip().lower() for item in items for name in str(item).split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def _starts(value: Any) -> tuple[str, ...]:
    """Commas part names and folders, but not the genes of one genome."""
    items = map(_architecture, value if isinstance(value, list | tuple) else [value])
    parts = ([text] if re.fullmatch(r"[\d\s,\[\]]+", text) else text.split(",") for text in items)
    return tuple(name.strip() for part in parts for name in part if name.strip())


def _amount(value: Any) -> int:
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d\d?)?) *([kmg]?)", str(value).lower())
    if not match:
        raise ValueError("give a number, such as 50000, 50k or 1.5M")
    return round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}[match[2]])


def _architecture(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Attacks = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_names)]
Amount = Annotated[int, Field(ge=1), BeforeValidator(_amount)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation is bool
        if isinstance(value, bool) and not is_switch:
            raise ValueError("this setting is not a switch")
        return value


class Shared(Settings):
    dataset: Literal["cifar10", "cifar100", "digits"] = "cifar10"
    """The images to learn from."""
    data_dir: Location | None = None
    """Holds CIFAR in torchvision's format, or as train/CLASS/ and test/CLASS/. Default: ./data."""
    epsilon: Annotated[float, BeforeValidator(_epsilon)] = 8 / 255
    """How far an attack may move each pixel, on a scale of 0..1, such as 8/255."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides every random choice."""
    device: str = "auto"
    """auto, cpu, cuda (every GPU) or cuda:N."""
    workers: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Processes that work side by side. Default: as many as cores or GPUs and memory allow."""
    ray: str | None = None
    """Work on the existing Ray cluster at this HOST:PORT."""
    time_limit: Annotated[float, Field(gt=0), BeforeValidator(_duration)] | None = None
    """Stop cleanly after this long, such as 600, 90m or 12h."""
    transfer_epochs: Count = 2
    """Epochs of the normally trained network that the transfer attack comes from."""


class Training(Settings):
    space: str = "darts"
    """What genes describe: darts (32 genes), nb201 (6 genes), or your own as module:Class."""
    channels: Annotated[int, Field(ge=2, le=1024)] = 16
    """Width of the first cells; it doubles at each reduction."""
    cells: Annotated[int, Field(ge=1, le=200)] = 5
    """Number of cells. In the space darts, two of them are reductions."""
    skeleton: Literal["residual", "plain"] = "residual"
    """residual gives each cell a shortcut, which fp-better needs; plain is the paper's."""
    stem_stride: Annotated[int, Field(ge=1, le=4)] = 1
    """2 halves the images in the first layer, for about a quarter of the cost."""
    method: str = "fp-better"
    """fp-better, standard, fgsm-rs or pgd-K."""
    epochs: Count = 110
    """Passes over the training images."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Images in a training step."""
    train_images: Annotated[int, Field(ge=2)] | None = None
    """How many images to train on."""
    val_images: Annotated[int, Field(ge=2)] = 2000
    """How many images of the training split to set aside for every choice."""
    learning_rate: Annotated[float, Field(gt=0)] = 0.1
    """The highest learning rate."""
    schedule: Literal["steps", "triangular"] = "steps"
    """steps cuts the rate tenfold twice near the end; triangular rises, then falls to 0."""
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    """SGD's weight decay."""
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


class TestImages(Settings):
    test_images: Count | None = None
    """How many test images every attack is run on."""
    autoattack_images: Count | None = None
    """A smaller number of them for AutoAttack."""


class Testing(TestImages):
    attacks: Attacks = ("pgd-10", "pgd-20", "pgd-50", "cw", "autoattack")
    """Comma-separated: fgsm, bim, pgd, ffgsm, transfer, pgd-K, cw, autoattack."""
    checkpoint: Literal["best", "last"] = "best"
    """Which weights to evaluate."""


class SearchSettings(Training, Shared):
    budget: Annotated[int, Field(ge=1, le=1_000_000)] = 200
    """The number of trainings. A larger one extends a finished search."""
    strategy: Literal["surrogate", "nsga2", "random"] = "surrogate"
    """How candidates are chosen: by a model of the results, as in the paper, or at random."""
    objective: Literal["mean", "random", "fgsm", "worst", "clean"] = "mean"
    """f2 from all attacks, a random one, FGSM or each image's worst; clean selects by f1 alone."""
    repeat_share: Annotated[float, Field(ge=0, le=0.75)] = 0
    """The share of the budget, at its end, that trains the leaders again, if it is 16 or more."""
    table: Location | None = None
    """Look accuracies up in this CSV file instead of training: genes, clean, and attacks."""
    max_parameters: Amount | None = None
    """Train no candidate with more parameters than this, such as 50k or 1.5M."""
    max_flops: Amount | None = None
    """Train no candidate with more FLOPs an image than this, at two for each multiply-add."""
    start_from: Annotated[tuple[str, ...], BeforeValidator(_starts)] = ()
    """The first candidates: published cells, finalists, searches' folders or genes. Repeatable."""
    population: Annotated[int, Field(ge=2)] | None = None
    """NSGA-II's population. Default: 15; for nsga2, a fifth of the budget, between 8 and 30."""
    lag: Count | None = None
    """Except in nsga2, candidate i waits for results 0..i-lag. Default: 2 x workers, at least 8."""
    attacks: Attacks = ("fgsm", "bim", "pgd", "ffgsm", "transfer")
    """What candidates are scored under: fgsm, bim, pgd, ffgsm, transfer, pgd-K, cw, autoattack."""

    def with_defaults(self, workers: int) -> "SearchSettings":
        """Fills in the population and the lag."""
        population = min(30, max(8, round(self.budget / 5))) if self.strategy == "nsga2" else 15
        lag = self.lag or max(8, 2 * workers)
        return self.model_copy(update={"population": self.population or population, "lag": lag})


class EvaluateSettings(Testing, Shared):
    pass


class Retraining(Testing, Training):
    pass


class RetrainSettings(Retraining, Shared):
    arch: Annotated[str, BeforeValidator(_architecture)] | None = None
    """A finalist's name, DARTS, PDARTS, AdvRush, RACL, ResNet-18, or comma-separated genes."""


class RunSettings(TestImages, SearchSettings):
    retrain: Retraining | None = None


# These may differ when a folder is continued.
CHANGEABLE = frozenset({"budget", "time_limit", "workers", "device", "ray"})
