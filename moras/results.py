"""What the Python API returns. Each result is also in its `folder`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from moras.evaluation.result import Checks as Checks
from moras.evaluation.result import ClassAccuracy as ClassAccuracy
from moras.evaluation.result import EvaluationResult as EvaluationResult
from moras.output.frames import Tabular
from moras.storage.folder import Result

if TYPE_CHECKING:
    from torch import nn

    from moras.nas.archive import Finalist


@dataclass(frozen=True)
class SearchResult(Result, Tabular):
    finalists: list["Finalist"]
    recommended: "Finalist"
    hypervolume: float

    def records(self) -> list[dict[str, Any]]:
        return [
            {"name": f.name, **f.accuracy, "parameters": f.parameters, "flops": f.flops}
            | {"latency (ms)": f.latency, "recommended": f.recommended}
            for f in self.finalists
        ]


@dataclass(frozen=True)
class ModelResult(Result, Tabular):
    name: str
    classes: list[str]
    parameters: int
    validation: dict[str, float]
    evaluation: EvaluationResult
    flops: int | None = None
    latency: float | None = None  # in milliseconds

    def records(self) -> list[dict[str, Any]]:
        figures = {figure.name: figure.share for figure in self.evaluation.figures()}
        return [
            {
                "name": self.name,
                **figures,
                "parameters": self.parameters,
                "latency (ms)": self.latency,
            }
        ]

    def load(self, checkpoint: Literal["best", "last"] = "best") -> "nn.Module":
        from moras.training.model import StoredModel

        return StoredModel.open(self.folder, checkpoint).module()


@dataclass(frozen=True)
class RunResult(Result, Tabular):
    search: SearchResult
    models: list[ModelResult]  # the finalists', the baselines', and then any others
    recommended: ModelResult

    def records(self) -> list[dict[str, Any]]:
        return [m.records()[0] | {"recommended": m is self.recommended} for m in self.models]


@dataclass(frozen=True)
class TuningResult(Result, Tabular):
    best: dict[str, float]
    config: Path  # a file that retrains with them
    gain: float | None  # over the default, if the leaders were repeated
    within_noise: bool | None

    def records(self) -> list[dict[str, Any]]:
        return [self.best | {"gain": self.gain, "within noise": self.within_noise}]


@dataclass(frozen=True)
class ComparisonResult(Result, Tabular):
    rows: list[dict[str, Any]]  # as in results.csv

    def records(self) -> list[dict[str, Any]]:
        return self.rows


@dataclass(frozen=True)
class Inspection(Tabular):
    page: Path
    classes: list[str]
    counts: dict[str, dict[str, int]]  # of each class in each split
    notes: list[str]  # on the sources, the groups, the copies and the sizes

    def records(self) -> list[dict[str, Any]]:
        return [{"class": name, **own} for name, own in self.counts.items()]


@dataclass(frozen=True)
class Exported:
    onnx: Path
    torch_export: Path
    largest_difference: float | None  # from the original's logits; None if the files were copied


@dataclass(frozen=True)
class Prediction:
    file: str
    label: str
    confidence: float
    confidences: dict[str, float]  # of every class, the likeliest first


class Predictions(list[Prediction], Tabular):
    def records(self) -> list[dict[str, Any]]:
        return [{"file": p.file, "class": p.label, "confidence": p.confidence} for p in self]
