"""Every setting's type, default, help, check and scope. `choosing` refines some of the defaults."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationInfo,
    create_model,
    field_validator,
)

from fpbetter.recipe import Precision, Recipe, Share
from fpbetter.threat import Norm, Threat
from moras.settings import parsing
from moras.settings.scopes import Scope

Count = Annotated[int, Field(ge=1)]
Attacks = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(parsing.lower_case)]
Names = Annotated[tuple[str, ...], BeforeValidator(parsing.listed)]
Amount = Annotated[int, Field(ge=1), BeforeValidator(parsing.amount)]
Seeds = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(parsing.lower_case)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parsing.duration)]
Milliseconds = Annotated[float, Field(gt=0), BeforeValidator(parsing.milliseconds)]
ImageSize = Annotated[int | str, BeforeValidator(parsing.image_size)]
ClassNames = Annotated[tuple[str, ...], BeforeValidator(parsing.class_names)]
LabelFiles = Annotated[tuple[str, ...], BeforeValidator(parsing.label_files)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


DEFAULT_ATTACKS = ("pgd-10", "pgd-20", "pgd-50", "cw", "margin", "autoattack")


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        if isinstance(value, bool) and not is_switch:
            raise ValueError("this setting is not a switch")
        return value


# What a model's figures depend on travels with it: from a search, and into later evaluations.
CARRIED = Scope.INHERITED_WITH_DATA | Scope.FROM_MODEL


class DataSettings(Settings):
    image_size: Annotated[ImageSize | None, Scope.DATA, CARRIED] = None
    """Resize the images to this side, or to HEIGHTxWIDTH. Default: their own up to 64, and else
    32 to 128, by the data and the network. A model from elsewhere gets them at their own size."""
    classes: Annotated[ClassNames | None, Scope.DATA, CARRIED] = None
    """The classes in the order of the model's logits, or a file with one on each line. Images of
    other classes are left out. Default: the sorted names."""
    labels: Annotated[LabelFiles | None, Scope.DATA, Scope.PATH, CARRIED] = None
    """A table or list of labels or splits, or none for the folders' names. Repeatable. Default:
    the one reading that fits."""
    image_column: Annotated[str | None, Scope.DATA, CARRIED] = None
    """The column that holds or names the images. Default: by its values and its name."""
    label_column: Annotated[str | None, Scope.DATA, CARRIED] = None
    """The column that holds the classes, or one for each class between commas."""
    split_column: Annotated[str | None, Scope.DATA, CARRIED] = None
    """The column that says train, val or test, or none."""
    group_column: Annotated[str | None, Scope.DATA, CARRIED] = None
    """Images with the same value in this column stay in one split. With none, only copies do."""
    bit_depth: Annotated[int, Field(ge=8, le=16), CARRIED] = 16
    """The bits that 16-bit files use. Default: for your own images, the fewest that hold them."""
    near_copies: Annotated[bool, CARRIED] = False
    """Keep re-saved, mirrored and turned copies in one split. Default: on for your own images."""


class Shared(DataSettings):
    dataset: Annotated[str, BeforeValidator(parsing.dataset), Scope.DATA, CARRIED] = "cifar10"
    """Your images as a folder, a labels file, Parquet or .npz, or cifar10, cifar100, digits,
    mnist, fashion-mnist, svhn, tiny-imagenet or imagenet."""
    data_dir: Annotated[Location | None, Scope.DATA, Scope.PATH, CARRIED] = None
    """Holds the data set in its published layout, or CIFAR as class folders. Default: ./data."""
    split_version: Annotated[int, Field(ge=1, le=2), CARRIED] = 1
    """1 splits as earlier releases did, without groups. Default: 2 for your own images."""
    stream: Annotated[bool | None, Scope.RESUMABLE] = None
    """Read image files a batch at a time. Default: if they are large or would fill the memory."""
    epsilon: Annotated[float, BeforeValidator(parsing.epsilon), CARRIED] = 8 / 255
    """How far an attack may move each pixel, on a scale of 0..1, such as 8/255. Under --norm l2,
    it is the length of the whole change, and 0.5 by default."""
    norm: Annotated[Norm, BeforeValidator(parsing.norm), CARRIED] = "linf"
    """linf limits the change of each pixel, and l2 the Euclidean length of the whole change."""
    seed: Annotated[int, Field(ge=0), Scope.FROM_MODEL] = 0
    """Decides every random choice."""
    device: Annotated[str, Scope.RESUMABLE] = "auto"
    """auto, cpu, cuda (every GPU), cuda:N, or mps for a Mac's GPU, which is untested."""
    workers: Annotated[int | None, Field(ge=1, le=4096), Scope.RESUMABLE] = None
    """Processes that work side by side. Default: as many as cores or GPUs and memory allow."""
    ray: Annotated[str | None, Scope.RESUMABLE] = None
    """Work on the existing Ray cluster at this HOST:PORT."""
    time_limit: Annotated[Duration | None, Scope.RESUMABLE] = None
    """Stop cleanly after this long, such as 600, 90m or 12h."""
    tensorboard: Annotated[bool, Scope.RESUMABLE] = False
    """Write live curves for TensorBoard into the results' folder."""
    transfer_epochs: Annotated[Count, Scope.EVALUATION] = 2
    """Epochs of the normally trained network that the transfer attack comes from."""
    transfer_source: Annotated[str, Scope.EVALUATION] = "DARTS"
    """That network's architecture."""

    @property
    def threat(self) -> Threat:
        return Threat(self.norm, self.epsilon)


# What most users get, in the place of a `Recipe`'s own defaults, which are FP-Better's paper's.
USUAL_RECIPE = {"batch_size": 128, "schedule": "trapezoid", "learning_rate": 0.14, "momentum": 0.8}
USUAL_RECIPE |= {"noise": 1, "project": False, "clean_share": 0.2, "ramp": 0.4, "clean_weight": 0.4}
RECIPE_DEFAULTS = USUAL_RECIPE | {"method": "fp-better+", "epochs": 8, "label_smoothing": 0}


def _settings_from_recipe(**scopes: Scope) -> Any:
    """Every field of `Recipe` is a setting, so a field is declared there alone."""
    declared: dict[str, Any] = {
        name: (
            Annotated[field.annotation, field, scopes.get(name, Scope(0))],
            RECIPE_DEFAULTS.get(name, field.default),
        )
        for name, field in vars(Recipe)["__pydantic_fields__"].items()
        if name not in Shared.model_fields
    }
    return create_model("RecipeSettings", __base__=Settings, **declared)


if TYPE_CHECKING:

    class RecipeSettings(Settings, Recipe): ...

else:
    RecipeSettings = _settings_from_recipe(
        **dict.fromkeys(
            ("epochs", "batch_size", "learning_rate"), Scope.SEARCH_ONLY | Scope.CHOSEN
        ),
        steps=Scope.SEARCH_ONLY,
        momentum=Scope.SEARCH_ONLY,
        schedule=Scope.SEARCH_ONLY,
        weight_decay=Scope.SEARCH_ONLY,
        label_smoothing=Scope.SEARCH_ONLY,
        flip=Scope.INHERITED_WITH_DATA,
    )


class Training(RecipeSettings):
    space: str = "darts"
    """What genes describe: darts (32 genes), resnet, nb201, or your own as module:Class."""
    channels: Annotated[int, Field(ge=2, le=1024), Scope.SEARCH_ONLY] = 48
    """Width of the first stage; it doubles at each reduction."""
    cells: Annotated[int, Field(ge=1, le=200), Scope.SEARCH_ONLY] = 2
    """Number of cells. In the space darts, two of them are reductions."""
    skeleton: Annotated[Literal["dense", "residual", "plain"], Scope.INHERITED] = "dense"
    """dense sets the cells beside a fast trunk, residual only gives each a shortcut, and plain
    is the paper's, in which FP-Better has nothing to skip."""
    stem_stride: Annotated[int, Field(ge=1, le=4), Scope.SEARCH_ONLY] = 2
    """2 halves the images in the first layer, for about a quarter of the cost."""
    hidden_units: Annotated[int, Field(ge=0, le=4096), Scope.SEARCH_ONLY] = 0
    """The width of a hidden layer before the classifier, in the space resnet and on the dense
    skeleton. Default: up to 256 in a retraining on a CPU, and none under a limit on the size."""
    max_parameters: Annotated[Amount | None, Scope.INHERITED] = None
    """The most parameters, such as 50k or 1.5M. A retraining is narrowed until it has no more."""
    max_flops: Annotated[Amount | None, Scope.INHERITED] = None
    """The most FLOPs for an image, at two for each multiply-add."""
    max_latency: Annotated[Milliseconds | None, Scope.INHERITED] = None
    """The longest that onnxruntime may take for one image on one thread, such as 2ms."""
    max_channels: Annotated[int | None, Field(ge=2), Scope.KEPT, Scope.SEARCH_ONLY] = None
    """The most channels. Default: what --max-latency allows, measured once."""
    equal_cost: Annotated[bool, Scope.SEARCH_ONLY] = False
    """Scale each network's width until a training step costs as much as one of the space's
    default network. Default: on in the spaces darts and resnet, unless you give a size."""
    grey: bool = False
    """Read your images with one channel. Default: on if the network's first layer takes one."""
    train_images: Annotated[int | None, Field(ge=2), Scope.SEARCH_ONLY] = None
    """How many images to train on."""
    val_images: Annotated[int, Field(ge=2), Scope.SEARCH_ONLY] = 2000
    """How many images of the training split to set aside for every choice."""


class EvaluationEffort(Settings):
    test_images: Annotated[Count | None, Scope.EVALUATION, Scope.CHOSEN] = None
    """How many test images every attack is run on."""
    autoattack_images: Annotated[Count | None, Scope.EVALUATION] = None
    """A smaller, fixed number of them for AutoAttack."""
    audit_images: Annotated[Count | None, Scope.EVALUATION] = None
    """With the attack margin, AutoAttack starts on this many, and goes on while it finds more."""
    restarts: Annotated[int, Field(ge=1, le=1000), Scope.EVALUATION] = 1
    """How often each attack with a random start tries an image."""
    checks: Annotated[bool, Scope.EVALUATION] = True
    """Look for masked gradients, and measure accuracy against epsilon."""


class EvaluationOptions(EvaluationEffort):
    attacks: Annotated[Attacks, Scope.EVALUATION] = DEFAULT_ATTACKS
    """Comma-separated: fgsm, bim, pgd, ffgsm, pgd-K, cw, margin, transfer, substitute, square,
    autoattack, or your own as module:function."""
    checkpoint: Annotated[Literal["best", "last"], Scope.EVALUATION] = "best"
    """Which weights to evaluate."""
    transfer_from: Annotated[Location | None, Scope.EVALUATION] = None
    """A stored model to take the transfer attack from, instead of training a source."""
    split: Annotated[Literal["test", "val"], Scope.EVALUATION] = "test"
    """Score test images or, to choose between models, the model's validation images."""


class CalibrateSettings(Training, Shared):
    attacks: Annotated[Attacks, Scope.SEARCH_ONLY] = ("fgsm", "bim", "pgd", "ffgsm", "transfer")
    """What networks are scored under: fgsm, bim, pgd, ffgsm, transfer, pgd-K, cw, margin."""
    references: Names = ()
    """The networks, or `all` 18, whose errors give f2's means and deviations. Default: all in
    calibrate, and none in a search."""


class SearchSettings(CalibrateSettings):
    budget: Annotated[int, Field(ge=1, le=1_000_000), Scope.RESUMABLE, Scope.CHOSEN] = 48
    """The number of trainings. A larger one extends a finished search."""
    strategy: Literal["surrogate", "nsga2", "random"] = "surrogate"
    """How candidates are chosen: by a model of the results, as in the paper, or at random."""
    objective: Literal["mean", "random", "fgsm", "worst", "clean", "latency"] = "mean"
    """What is weighed against clean accuracy: the mean of all attacks, a random one, FGSM or each
    image's worst. clean ignores the attacks, and latency weighs both accuracies against speed."""
    time_budget: Annotated[Duration | None, Scope.SEARCH_ONLY] = None
    """How long the command may take, such as 10m. It decides the number of trainings."""
    rungs: Annotated[int, Field(ge=1, le=6)] = 1
    """The rounds of successive halving. The best of each round train on, three times as long."""
    with_default: bool = False
    """Train the space's default network as a candidate, in every round."""
    repeat_share: Annotated[float, Field(ge=0, le=0.75)] = 0
    """The share of the budget, at its end, that trains the leaders again, if it is 16 or more."""
    table: Annotated[Location | None, Scope.PATH] = None
    """Look accuracies up in this CSV file instead of training: genes, clean, and attacks."""
    start_from: Names = ()
    """The first candidates: published cells, finalists, searches' folders or genes. Repeatable."""
    population: Annotated[int | None, Field(ge=2), Scope.KEPT] = None
    """NSGA-II's population. Default: 15; for nsga2, a fifth of the budget, between 8 and 30."""
    lag: Annotated[Count | None, Scope.KEPT] = None
    """Except in nsga2, candidate i waits for results 0..i-lag. Default: 2 x workers, at least 8."""
    error_statistics: dict[str, tuple[Share, Share]] | None = None
    """Each attack's mean error and deviation for f2, as in the file that calibrate writes."""

    @property
    def is_skipped(self) -> bool:
        """A time budget left no room for it, so there is only one network."""
        return bool(self.time_budget) and self.budget == 1

    @property
    def at_once(self) -> int:
        """The most trainings that can be under way. nsga2 waits for each generation."""
        size = self.population or self.defaults(1)["population"]
        return min(self.budget, size) if self.strategy == "nsga2" else self.budget

    def defaults(self, workers: int) -> dict[str, int]:
        """Those that depend on the strategy, the budget and the hardware."""
        population = min(30, max(8, round(self.budget / 5))) if self.strategy == "nsga2" else 15
        return {"population": population, "lag": max(8, 2 * workers)}


class EvaluateSettings(EvaluationOptions, Shared):
    batch_size: Annotated[Count | None, Scope.RESUMABLE] = None
    """The most images in a pass, to save memory. Default: 128 on a CPU, and up to 1,024."""
    precision: Annotated[Precision, Scope.EVALUATION] = "auto"
    """auto takes gradients in bf16 where the processor has it. Images are judged in fp32."""


class RetrainOptions(EvaluationOptions, Training):
    val_images: Annotated[int, Field(ge=0)] = 2000
    """How many images of the training split choose the best epoch; with 0, it is the last."""
    teacher: Annotated[str | None, BeforeValidator(parsing.model)] = None
    """Also learn from this model's answers: a model's folder, module:function or timm:NAME."""
    extra_data: Location | None = None
    """More training images, such as generated ones. An uncompressed .npz may be of any size."""
    ranks: Annotated[int, Field(ge=1, le=64), Scope.RESUMABLE] = 1
    """Processes that share each training step, with a GPU each."""


class TimedRetraining(RetrainOptions):
    time_budget: Duration | None = None
    """How long a training may take, such as 10m. It decides the width and the number of steps."""


class RetrainSettings(TimedRetraining, Shared):
    arch: Annotated[str, BeforeValidator(parsing.architecture)] | None = None
    """A finalist, DARTS, PDARTS, AdvRush, RACL, a network such as ResNet-18, genes, timm:NAME
    or module:function. Default: the best network that we know."""


class RunSettings(EvaluationEffort, SearchSettings):
    baselines: Annotated[Names, Scope.RESUMABLE] = ()
    """Architectures to train and evaluate beside the finalists, such as DARTS,ResNet-18."""
    pretrained: Annotated[bool, Scope.RESUMABLE] = False
    """Download a pretrained ResNet-18, and fine-tune it beside the finalists."""
    use_all_images: Annotated[bool | None, Scope.RESUMABLE] = None
    """In the end, train the chosen network on the validation images too. Default: if you have
    under 2,000 images and no validation split."""
    ordinary: Annotated[bool | None, Scope.RESUMABLE] = None
    """Also train a classifier without any defence, to compare. Default: on for your own images."""
    retrain: RetrainOptions | None = None


class TuneSettings(Training, Shared):
    arch: Annotated[str, BeforeValidator(parsing.architecture)] | None = None
    """A finalist, a published cell, a residual network such as ResNet-18, or genes. Default: as
    in retrain."""
    budget: Annotated[int, Field(ge=1, le=10_000), Scope.RESUMABLE] = 12
    """The number of trials. A larger one extends a finished tuning."""
    tune: Annotated[tuple[str, ...], BeforeValidator(parsing.tuned)] = ("mu",)
    """What to tune besides mu: p-min, step-size, learning-rate."""
    variant: Literal["code", "paper"] = "paper"
    """FP-Better as in its paper, or as in its authors' code, whose rule rarely lets mu act."""
    leaders: Annotated[int, Field(ge=0, le=20), Scope.EVALUATION] = 2
    """How many of the best trials are trained again, beside the default; 0 for none."""
    repeats: Annotated[int, Field(ge=2, le=20), Scope.EVALUATION] = 3
    """The new seeds for each of them."""
    autoattack_images: Annotated[Count | None, Scope.EVALUATION] = None
    """How many validation images AutoAttack adds to their worst case on."""
    lag: Annotated[Count | None, Scope.KEPT] = None
    """Trial i is chosen from trials 0..i-lag. Default: the number of workers."""


class CompareSettings(TimedRetraining, Shared):
    arch: Names = ()
    """Comma-separated architectures. For genes, repeat the flag. Default: as in retrain."""
    method: Annotated[tuple[str, ...], BeforeValidator(parsing.lower_case)] = ()  # type: ignore[assignment]
    """Comma-separated training methods. Default: as in retrain."""
    seeds: Annotated[Seeds, Scope.EVALUATION] = ()
    """Comma-separated seeds. Default: --seed and the next two."""
    vary: Annotated[tuple[str, ...], BeforeValidator(parsing.one_or_more)] = ()
    """Another setting and its values, such as epsilon=4/255,8/255. Repeatable."""
    checks: Annotated[bool, Scope.EVALUATION] = False
    """Look for masked gradients in every model, and measure its accuracy against epsilon."""
    landscape: Annotated[bool, Scope.EVALUATION] = False
    """Also draw each row's loss landscape."""
    budget: Annotated[int | None, Field(ge=1, le=1_000_000), Scope.RESUMABLE] = None
    """The trainings of each search that a row needs."""
    references: Names = ()
    """The reference networks of those searches."""


ModelSettings = EvaluateSettings | RetrainSettings
TrainingSettings = SearchSettings | RetrainSettings | TuneSettings
COMMANDS: dict[str, type[Settings]] = {
    "search": SearchSettings,
    "retrain": RetrainSettings,
    "evaluate": EvaluateSettings,
    "run": RunSettings,
    "tune": TuneSettings,
    "compare": CompareSettings,
    "calibrate": CalibrateSettings,
}
