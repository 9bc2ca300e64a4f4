"""The values that a decision starts from, for each situation."""

from collections.abc import Iterator, Sequence

from fpbetter.recipe import Recipe
from moras.settings.declarations import RECIPE_DEFAULTS, USUAL_RECIPE, Settings
from moras.settings.sources import MACHINES, Stage, Values, preset_values

# What the presets in configs/ are laid over: FP-Better's paper, and the cells of MORAS.
PUBLISHED = {name: getattr(Recipe(), name) for name in RECIPE_DEFAULTS}
PUBLISHED |= {"skeleton": "residual", "channels": 16, "cells": 5, "stem_stride": 1}
TRIANGULAR = {"schedule": "triangular", "label_smoothing": 0, "sampled_share": 0.75}
SMALL = TRIANGULAR | {"batch_size": 64, "crop": False}  # so short a training does not overfit

# A row applies where all of its words do, and replaces the values of the rows above it. The words
# are a preset, a stage and a method, then `trunk` for both `resnet` and the `dense` skeleton.
ROWS: dict[str, Values] = {
    "": {"method": "fp-better+", "skeleton": "dense"},
    "search": {"with_default": True},
    "retrain": {"recover": True},
    "tune": {"recover": False},
    # 8/255 is half a grey step of the digits.
    "demo": SMALL
    | {"epsilon": 0.1, "flip": False, "learning_rate": 0.2}
    | {"channels": 8, "cells": 2, "val_images": 256},
    "demo search": {"budget": 10, "epochs": 2},
    "demo retrain": {"epochs": 8, "audit_images": 64, "autoattack_images": 16},
    "demo tune": {"budget": 6, "leaders": 1, "repeats": 2},
    "demo fp-better+": USUAL_RECIPE | {"batch_size": 64},
    "demo trunk": {"channels": 16},
    "cpu": SMALL | {"learning_rate": 0.1, "cells": 5, "stem_stride": 2},
    # On 1,000 validation images, a ranking of candidates is mostly noise.
    "cpu search": {"budget": 48, "rungs": 3, "channels": 8, "epochs": 2, "val_images": 3000}
    | {"train_images": 5000},
    "cpu retrain": {"channels": 16, "epochs": 6, "val_images": 1000, "test_images": 2000}
    | {"audit_images": 64, "autoattack_images": 256},
    "cpu tune": {"autoattack_images": 64},
    "cpu fp-better+": USUAL_RECIPE,
    "cpu fp-better+ retrain": {"sampled_share": 0.4, "validations": 2},
    "cpu trunk search": {"channels": 32, "epochs": 3, "train_images": 45000, "transfer_epochs": 1},
    "cpu trunk retrain": {"channels": 48, "epochs": 8, "hidden_units": 256},
    "cpu trunk": {"equal_cost": True},
    "cpu dense": {"cells": 2},
    "cpu dense retrain": {"epochs": 11},
    "cpu resnet fp-better+": {"sampled_share": 0},  # of so few blocks, none is worth skipping
    "cpu resnet fp-better+ tune": {"sampled_share": 0.75},
    # The sizes of MORAS's authors for the search, and FP-Better's recipe for the retraining.
    "gpu search": TRIANGULAR
    | {"budget": 200, "rungs": 3, "channels": 24, "cells": 11, "epochs": 15}
    | {"train_images": 10000, "learning_rate": 0.2, "transfer_epochs": 15},
    "gpu retrain": {"channels": 36, "cells": 20, "transfer_epochs": 5, "audit_images": 512},
    "gpu tune": {"autoattack_images": 256},
    "gpu fp-better+": {"batch_size": 256, "schedule": "trapezoid", "learning_rate": 0.1}
    | {"momentum": 0.8, "clean_share": 0.1, "ramp": 0.3, "clean_weight": 0.4},
    "gpu fp-better+ retrain": {"epochs": 30, "sampled_share": 0.4, "validations": 3},
    "gpu trunk search": {"channels": 48, "epochs": 10, "train_images": 45000, "transfer_epochs": 4},
    "gpu trunk": {"equal_cost": True},
    "gpu dense": {"cells": 4},
    "gpu dense retrain": {"channels": 96},
    "gpu resnet retrain": {"channels": 64},
}

FOR_FEW_IMAGES = {"label_smoothing": 0.2, "noise": 0.5, "project": False, "momentum": 0.9}
FOR_FEW_IMAGES |= {"clean_share": 0, "ramp": 0.3, "clean_weight": 1}
FEW_IMAGES_SIZES = {"channels": 32, "hidden_units": 128}
FINE_TUNING = {"fit_head": True, "optimizer": "muon", "learning_rate": 0.016, "momentum": 0.8}
FINE_TUNING |= {"label_smoothing": 0.1, "schedule": "trapezoid", "batch_size": 32, "epochs": 3}
FINE_TUNING |= {"noise": 2, "clean_share": 0, "ramp": 0.3, "sampled_share": 0, "validations": 3}
RELEARNING = {"learning_rate": 0.06, "label_smoothing": 0.3}  # at the gentle rate, it collapsed
# For an optimiser that is not the recipe's own.
RATES = {"muon": 0.14, "sgd": 0.1, "adamw": 0.001}
FINE_TUNING_RATES = {"sgd": 0.01, "adamw": 0.002}


def undoes_pretraining(norm: str, epsilon: float) -> bool:
    """At so large an epsilon, little of a pretrained network's features is of use."""
    return norm == "linf" and epsilon > 4 / 255


def default_preset(dataset: str, device: str) -> str:
    if dataset in ("tiny-imagenet", "imagenet"):
        return dataset
    return "demo" if dataset == "digits" else "cpu" if device == "cpu" else "gpu"


def complete_presets(named: Sequence[str], dataset: str, device: str) -> list[str]:
    """`fine-tuning` is a recipe, which needs another preset's sizes."""
    return (
        list(named) if set(named) - {"fine-tuning"} else [default_preset(dataset, device), *named]
    )


def preset_rows(
    presets: Sequence[str], kind: type[Settings], stage: Stage, *words: str
) -> Iterator[tuple[str, Values]]:
    """Each preset's values, in a situation that `words` describe."""
    situation = {stage, *words, *(["retrain"] if stage == "tune" else [])}
    for name in presets:
        values = preset_values([name], kind, stage)
        for row, own in ROWS.items() if name in MACHINES else ():
            values |= own if {*row.split()} <= {name, *situation} else {}
        yield name, {n: value for n, value in values.items() if n in kind.model_fields}


def starting_values(
    presets: Sequence[str], kind: type[Settings], stage: Stage, *words: str
) -> Values:
    values = {name: value for name, value in PUBLISHED.items() if name in kind.model_fields}
    for _, own in preset_rows(presets, kind, stage, *words):
        values |= own
    return values
