"""Data sets: reading them, and splitting off the validation images."""

from moras.data.dataset import Dataset, Split
from moras.data.labelled import Labelled

__all__ = ["Dataset", "Labelled", "Split"]
