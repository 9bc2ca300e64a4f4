"""Every setting's type, default, help and check. Presets override many of these defaults."""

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

from moras import parsing

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Attacks = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(parsing.lower_case)]
Names = Annotated[tuple[str, ...], BeforeValidator(parsing.listed)]
Amount = Annotated[int, Field(ge=1), BeforeValidator(parsing.amount)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        if isinstance(value, bool) and not is_switch:
            raise ValueError("this setting is not a switch")
        return value


class Shared(Settings):
    dataset: Annotated[str, BeforeValidator(parsing.dataset)] = "cifar10"
    """Your class folders or .npz file, or cifar10, cifar100, digits, tiny-imagenet, imagenet."""
    data_dir: Location | None = None
    """Holds the data set in its published layout, or CIFAR as class folders. Default: ./data."""
    image_size: Annotated[int, Field(ge=4, le=512)] | None = None
    """Resize the images to this height and width. Default: their own up to 64, and else 32."""
    stream: bool | None = None
    """Read image files a batch at a time. Default: if they are large or would fill the memory."""
    epsilon: Annotated[float, BeforeValidator(parsing.epsilon)] = 8 / 255
    """How far an attack may move each pixel, on a scale of 0..1, such as 8/255."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides every random choice."""
    device: str = "auto"
    """auto, cpu, cuda (every GPU) or cuda:N."""
    workers: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Processes that work side by side. Default: as many as cores or GPUs and memory allow."""
    ray: str | None = None
    """Work on the existing Ray cluster at this HOST:PORT."""
    time_limit: Annotated[float, Field(gt=0), BeforeValidator(parsing.duration)] | None = None
    """Stop cleanly after this long, such as 600, 90m or 12h."""
    transfer_epochs: Count = 2
    """Epochs of the normally trained network that the transfer attack comes from."""
    transfer_source: str = "DARTS"
    """That network's architecture."""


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
    """fp-better, fp-better+, standard, fgsm-rs, n-fgsm, pgd-K, fastadv+, fastadvw, free, yopo,
    fgsm-ga, fgsm-ckpt, stochastic, dropout, ticket, or your own as module:function."""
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
    schedule: Literal["steps", "thirds", "triangular"] = "steps"
    """steps cuts the rate tenfold twice near the end, thirds sooner; triangular rises and falls."""
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    """SGD's weight decay."""
    crop: bool = True
    """Shift training images at random."""
    flip: bool = True
    """Mirror training images at random."""
    balance: bool = False
    """Draw each class equally often. Default: for your own images, if the classes are uneven."""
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
    spatial: bool = True
    """FP-Better keeps early blocks more often; otherwise all have the chance p_min."""
    step_size: Annotated[float, Field(gt=0, le=10)] | None = None
    """The size of the training attack's step, in epsilons. Default: the method's own."""
    replays: Annotated[int, Field(ge=1, le=100)] = 8
    """How often the method free replays a batch."""
    optimizer: Literal["sgd", "muon"] | None = None
    """muon orthogonalises the convolutions' steps. Default: muon for fp-better+, and else sgd."""
    averaging: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The decay of a moving average of the weights, or 0 for none. Default: the method's own."""
    ramp: Share | None = None
    """The share of the training over which epsilon rises from 0. Default: the method's own."""
    noise: Annotated[float, Field(ge=0, le=10)] | None = None
    """The radius of fp-better+'s random start, in epsilons."""
    logit_penalty: Annotated[float, Field(ge=0)] | None = None
    """The weight of fp-better+'s penalty on how far its step moves the logits."""
    precision: Literal["auto", "fp32"] = "auto"
    """auto trains in bf16 where the processor has it. Scoring is always in fp32."""
    kernels: Literal["eager", "graphs", "compiled"] = "eager"
    """Train each block as CUDA graphs, or compiled. Neither has ever run on a GPU."""


class Thoroughness(Settings):
    test_images: Count | None = None
    """How many test images every attack is run on."""
    autoattack_images: Count | None = None
    """A smaller number of them for AutoAttack."""
    restarts: Annotated[int, Field(ge=1, le=1000)] = 1
    """How often each attack with a random start tries an image."""
    checks: bool = True
    """Look for masked gradients, and measure accuracy against epsilon."""


class Testing(Thoroughness):
    attacks: Attacks = ("pgd-10", "pgd-20", "pgd-50", "cw", "autoattack")
    """Comma-separated: fgsm, bim, pgd, ffgsm, pgd-K, cw, transfer, substitute, square, autoattack,
    or your own as module:function."""
    checkpoint: Literal["best", "last"] = "best"
    """Which weights to evaluate."""
    transfer_from: Location | None = None
    """A stored model to take the transfer attack from, instead of training a source."""
    split: Literal["test", "val"] = "test"
    """Score test images or, to choose between models, the model's validation images."""


class CalibrateSettings(Training, Shared):
    attacks: Attacks = ("fgsm", "bim", "pgd", "ffgsm", "transfer")
    """What networks are scored under: fgsm, bim, pgd, ffgsm, transfer, pgd-K, cw, autoattack."""
    references: Names = ()
    """The networks, or `all` 18, whose errors give f2's means and deviations."""


class SearchSettings(CalibrateSettings):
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
    start_from: Names = ()
    """The first candidates: published cells, finalists, searches' folders or genes. Repeatable."""
    population: Annotated[int, Field(ge=2)] | None = None
    """NSGA-II's population. Default: 15; for nsga2, a fifth of the budget, between 8 and 30."""
    lag: Count | None = None
    """Except in nsga2, candidate i waits for results 0..i-lag. Default: 2 x workers, at least 8."""
    error_statistics: dict[str, tuple[Share, Share]] | None = None
    """Each attack's mean error and deviation for f2, as in the file that calibrate writes."""

    def with_defaults(self, workers: int) -> "SearchSettings":
        """Fills in the population and the lag."""
        population = min(30, max(8, round(self.budget / 5))) if self.strategy == "nsga2" else 15
        lag = self.lag or max(8, 2 * workers)
        return self.model_copy(update={"population": self.population or population, "lag": lag})


class EvaluateSettings(Testing, Shared):
    pass


class Retraining(Testing, Training):
    val_images: Annotated[int, Field(ge=0)] = 2000
    """How many images of the training split choose the best epoch; with 0, it is the last."""


class RetrainSettings(Retraining, Shared):
    arch: Annotated[str, BeforeValidator(parsing.architecture)] | None = None
    """A finalist, DARTS, PDARTS, AdvRush, RACL, a network such as ResNet-18, or genes."""


class RunSettings(Thoroughness, SearchSettings):
    baselines: Names = ()
    """Architectures to train and evaluate beside the finalists, such as DARTS,ResNet-18."""
    retrain: Retraining | None = None


class TuneSettings(Training, Shared):
    arch: Annotated[str, BeforeValidator(parsing.architecture)] | None = None
    """A finalist, a published cell, a residual network such as ResNet-18, or genes."""
    budget: Annotated[int, Field(ge=1, le=10_000)] = 12
    """The number of trials. A larger one extends a finished tuning."""
    tune: Annotated[tuple[str, ...], BeforeValidator(parsing.tuned)] = ("mu",)
    """What to tune besides mu: p-min, step-size, learning-rate."""
    variant: Literal["code", "paper"] = "paper"
    """FP-Better as in its paper, or as in its authors' code, whose rule rarely lets mu act."""
    leaders: Annotated[int, Field(ge=0, le=20)] = 2
    """How many of the best trials are trained again, beside the default; 0 for none."""
    repeats: Annotated[int, Field(ge=2, le=20)] = 3
    """The new seeds for each of them."""
    autoattack_images: Count | None = None
    """How many validation images they are ranked on, under AutoAttack."""
    lag: Count | None = None
    """Trial i is chosen from trials 0..i-lag. Default: the number of workers."""


class CompareSettings(Retraining, Shared):
    arch: Names = ()
    """Comma-separated architectures. For genes, repeat the flag."""
    method: Annotated[tuple[str, ...], BeforeValidator(parsing.lower_case)] = ()  # type: ignore[assignment]
    """Comma-separated training methods."""
    seeds: Annotated[
        tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(parsing.lower_case)
    ] = ()
    """Comma-separated seeds. Default: --seed and the next two."""
    vary: Annotated[tuple[str, ...], BeforeValidator(parsing.one_or_more)] = ()
    """Another setting and its values, such as epsilon=4/255,8/255. Repeatable."""
    checks: bool = False
    """Look for masked gradients in every model, and measure its accuracy against epsilon."""
    landscape: bool = False
    """Also draw each row's loss landscape."""
    budget: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """The trainings of each search that a row needs."""
    references: Names = ()
    """The reference networks of those searches."""


# These may differ when a folder is continued.
CHANGEABLE = frozenset({"budget", "time_limit", "workers", "device", "ray", "stream", "baselines"})
