"""What the Python API returns. Each result is also in its `folder`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn

    from moras.evolution.archive import Finalist

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Result:
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE


@dataclass(frozen=True)
class SearchResult(Result):
    finalists: list["Finalist"]
    recommended: "Finalist"
    hypervolume: float


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    images: int
    clean: float | None
    worst_case: float | None
    worst_case_images: int


@dataclass(frozen=True)
class Checks:
    images: int
    accuracy: dict[str, float]
    curve: dict[float, float]  # accuracy under PGD-20, by epsilon
    signs: list[str]  # of masked gradients


@dataclass(frozen=True)
class EvaluationResult(Result):
    """The fields of evaluation.json."""

    epsilon: float
    checkpoint: str | None
    images: int
    accuracy: dict[str, float]
    attack_images: dict[str, int]
    worst_case: float
    worst_case_images: int
    unbroken: float
    intervals: dict[str, tuple[float, float]]
    per_class: list[ClassAccuracy]
    checks: Checks | None

    @classmethod
    def of(cls, folder: Path, stored: dict[str, Any]) -> "EvaluationResult":
        values = {field.name: stored.get(field.name) for field in fields(cls)} | {"folder": folder}
        values["per_class"] = [ClassAccuracy(**row) for row in stored["per_class"]]
        if checks := stored["checks"]:
            curve = {point["epsilon"]: point["accuracy"] for point in checks["curve"]}
            values["checks"] = Checks(**checks | {"curve": curve})
        return cls(**values)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ModelResult(Result):
    name: str
    classes: list[str]
    parameters: int
    validation: dict[str, float]
    evaluation: EvaluationResult

    def load(self, checkpoint: Literal["best", "last"] = "best") -> "nn.Module":
        from moras.storage.model import StoredModel

        return StoredModel.open(self.folder, checkpoint).module()


@dataclass(frozen=True)
class RunResult(Result):
    search: SearchResult
    models: list[ModelResult]  # the finalists', then the baselines'
    recommended: ModelResult


@dataclass(frozen=True)
class TuningResult(Result):
    best: dict[str, float]
    config: Path  # a file that retrains with them
    gain: float | None  # over the default, if the leaders were repeated
    within_noise: bool | None


@dataclass(frozen=True)
class ComparisonResult(Result):
    rows: list[dict[str, Any]]  # as in results.csv


@dataclass(frozen=True)
class Exported:
    onnx: Path
    torch_export: Path
    largest_difference: float  # from the original's logits


@dataclass(frozen=True)
class Prediction:
    file: str
    label: str
    confidence: float
    confidences: dict[str, float]  # of every class, the likeliest first
