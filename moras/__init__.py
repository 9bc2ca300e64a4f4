"""Finds image classifiers that stay accurate under adversarial attack."""

from moras.api import compare, evaluate, export, load, predict, report, retrain, run, search, tune
from moras.errors import InputError, RunError, Stopped

__all__ = [
    "InputError",
    "RunError",
    "Stopped",
    "compare",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "retrain",
    "run",
    "search",
    "tune",
]
