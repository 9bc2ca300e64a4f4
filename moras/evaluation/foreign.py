"""A model from elsewhere: which images it expects, and in which order it gives the classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from fpbetter import Images
from fpbetter.batching import scoring_batch_size
from fpbetter.scoring import predictions
from moras.data import Dataset, Labelled
from moras.data.decoding import with_channels
from moras.errors import InputError, one_line
from moras.evaluation.adapter import Adapter, first_images, quirks_on
from moras.evaluation.networks import ForeignNetwork, StoredNetwork
from moras.evaluation.scored import Scored, for_foreign_model, for_stored_model, in_class_order
from moras.evaluation.targets import TargetModel, carried_settings, check_classes, context_for
from moras.output import terminal
from moras.settings.sources import Values
from moras.training.context import Context
from moras.training.model import ORIGIN, StoredModel
from search_spaces.memory import module_bytes

IMAGES_FOR_THE_ORDER = 400


def foreign_name(source: object) -> str:
    return source if isinstance(source, str) else type(source).__name__


@contextmanager
def running(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"cannot run the model {name}: {one_line(error)}") from None


def open_foreign(source: Any, given: Values, split: str) -> tuple[TargetModel, Context]:
    """The model, and its data: at their own size, and with the channels that it takes."""
    name, network = foreign_name(source), ForeignNetwork(source)
    with running(name):
        module = network.own_module()
    # One that moras.load gave, bare or inside another module, has a record of what it has seen.
    folders = (Path(vars(part)[ORIGIN]) for part in module.modules() if ORIGIN in vars(part))
    stored = next((StoredModel.open(f) for f in folders if (f / "model.json").exists()), None)
    if stored:
        context, classes = (
            context_for(stored, carried_settings(stored) | given),
            stored.card.classes,
        )
    else:
        context = Context.open(given, keeps_size=True)
        classes = context.dataset.classes

    def scored_in(dataset: Dataset) -> Scored:
        return (
            for_stored_model(stored, dataset, split)
            if stored
            else for_foreign_model(dataset, split)
        )

    with running(name):
        scored = scored_in(context.dataset)
        find_quirks = partial(quirks_on, context.hardware.device)
        try:
            quirks = find_quirks(module, first_images(scored.images))
        except Exception as error:
            other = 4 - scored.images.image_shape[0]  # one channel for three, or three for one
            pixels = with_channels(np.asarray(scored.images[:2].pixels), other)
            try:
                find_quirks(module, torch.tensor(pixels) / 255)
            except Exception:
                shape = terminal.size(scored.images.image_shape)
                raise InputError(
                    f"cannot run the model {name} on images of {shape} ({one_line(error)}); "
                    "see --image-size"
                ) from None
            context = replace(context, dataset=context.dataset.reading(channels=other))
            scored = scored_in(context.dataset)
            quirks = find_quirks(module, first_images(scored.images))
        check_classes(context.dataset, classes, name)
        images = in_class_order(scored.images, context.dataset.classes, classes)
        network, x = replace(network, quirks=quirks), first_images(images)[:2]
        fingerprint, adapted = network.fingerprint(module, x), Adapter(module, quirks).eval()
        if (count := adapted(x).shape[1]) != len(classes):
            raise InputError(
                f"{name} gives {count} logits, but {context.dataset.name} has {len(classes)} "
                "classes; name the model's in their order with --classes"
            )
        if not given.get("classes"):
            check_class_order(adapted, images, classes, name)
        is_bare = stored and ORIGIN in vars(module)
        if stored and is_bare and torch.allclose(adapted(x), stored.module()(x), atol=1e-4):
            fingerprint = StoredNetwork(stored.card.blueprint, stored.weights).fingerprint()
        batch = scoring_batch_size("cpu", images.image_shape)
        need = module_bytes(adapted, images.image_shape, batch)
        network = network.for_workers(x)
    scored = replace(scored, images=images)
    return TargetModel(name, network, fingerprint, classes, scored, need, None), context


def check_class_order(model: nn.Module, images: Labelled, classes: list[str], name: str) -> None:
    """Refuses if another order, found on half of the images, is clearly better on the rest."""
    images = images[:IMAGES_FOR_THE_ORDER]
    labels, half = images.labels, len(images) // 2
    pixels = torch.tensor(np.asarray(images.pixels))
    answers = predictions(model, Images(pixels, torch.tensor(labels))).numpy()
    counts = 0.5 * np.eye(len(classes))  # ties keep the order
    np.add.at(counts, (answers[:half], labels[:half]), 1)
    _, order = linear_sum_assignment(counts, maximize=True)
    before, after = answers[half:] == labels[half:], order[answers[half:]] == labels[half:]
    gain, changed = after.sum() - before.sum(), (after != before).sum()
    constant = np.bincount(labels[half:]).max() / len(after)
    if gain > 3 * np.sqrt(changed) and after.mean() > (1 + constant) / 2:
        found = ",".join(classes[number] for number in order)
        raise InputError(
            f"{name} seems to give its classes in another order than the sorted names; "
            f"give that order with --classes, which looks like {found[:200]}"
        )
