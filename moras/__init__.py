"""Finds image classifiers that stay accurate under adversarial attack."""

from moras.api import (
    calibrate,
    compare,
    evaluate,
    export,
    inspect,
    load,
    predict,
    report,
    retrain,
    run,
    search,
    tune,
)
from moras.errors import InputError, RunError, Stopped

__all__ = [
    "InputError",
    "RunError",
    "Stopped",
    "calibrate",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load",
    "predict",
    "report",
    "retrain",
    "run",
    "search",
    "tune",
]
