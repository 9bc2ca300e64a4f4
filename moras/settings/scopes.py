"""Where a setting applies. Its declaration carries its scope, and every stage asks here."""

from enum import Flag, auto

from pydantic import BaseModel


class Scope(Flag):
    """Without one, a setting reaches every stage that has it, and is fixed once a folder exists."""

    SEARCH_ONLY = auto()  # on `run`, it does not reach the retraining
    RESUMABLE = auto()  # it may change whenever a folder is continued
    EVALUATION = auto()  # it changes no training, so only a search or a calibration fixes it
    KEPT = auto()  # its default is worked out once, and the folder keeps it
    CHOSEN = auto()  # --help says that its default depends on the data and the machine
    DATA = auto()  # it decides which images are read
    PATH = auto()  # what it names may move, since the content is compared instead
    INHERITED = auto()  # a finalist's retraining takes it from the search
    INHERITED_WITH_DATA = auto()  # likewise, unless the retraining has other data
    FROM_MODEL = auto()  # `evaluate` takes it from the model


def names_in(kind: type[BaseModel], scope: Scope) -> set[str]:
    """The settings of `kind` that have any of the flags in `scope`."""
    return {
        name
        for name, field in kind.model_fields.items()
        if any(isinstance(mark, Scope) and mark & scope for mark in field.metadata)
    }
