"""Any model that can be evaluated, as a teacher whose answers another network learns from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from fpbetter import Images
from fpbetter.head import fit_head, head_of
from fpbetter.images import at_size
from fpbetter.precision import trains_in_bf16
from fpbetter.recipe import Recipe
from moras.data import Dataset, Labelled
from moras.errors import InputError, as_input_error
from moras.evaluation.adapter import find_quirks, first_images
from moras.evaluation.foreign import check_class_order, running
from moras.evaluation.networks import (
    ForeignNetwork,
    Network,
    StoredNetwork,
    is_foreign,
    normalised_timm,
)
from moras.output import terminal
from moras.training.model import StoredModel
from moras.training.seen import has_seen
from search_spaces.external import is_timm, timm_architecture, timm_config

IMAGES_FOR_THE_HEAD, PRETRAINED_SIDE = 2000, 128


class _Answers(nn.Module):
    def __init__(self, model: nn.Module, size: tuple[int, ...], order: list[int]) -> None:
        super().__init__()
        self.model, self.size, self.order = model, size, order
        self.bf16 = trains_in_bf16(model, Recipe())

    def forward(self, x: Tensor) -> Tensor:
        x = at_size(x, self.size[1:]).expand(-1, self.size[0], -1, -1)
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16):
            logits: Tensor = self.model(x)[:, self.order]
        return logits


@dataclass(frozen=True)
class Teacher:
    network: Network
    image_shape: tuple[int, ...]  # that it takes
    order: tuple[int, ...]  # of its logits, for the student's classes

    def new_model(self, device: str) -> nn.Module:
        model = self.network.new_model(device).requires_grad_(False)
        return _Answers(model, self.image_shape, list(self.order))


def open_teacher(name: str | None, dataset: Dataset, train: Labelled) -> Teacher | None:
    if not name:
        return None
    classes, shape = dataset.classes, train.image_shape
    if not is_foreign(name):
        return _stored(StoredModel.open(Path(name)), dataset, train)
    if is_timm(name):
        with as_input_error():
            side = timm_config(timm_architecture(name))["side"]
        shape = (3, *(side or max(PRETRAINED_SIDE, own) for own in shape[1:]))
        source = _WithFittedHead.to(name, train, len(classes), shape)
        return Teacher(ForeignNetwork(source), shape, tuple(range(len(classes))))
    with running(name):
        network = ForeignNetwork(name)
        network = replace(network, quirks=find_quirks(network.own_module(), first_images(train)))
        model = network.new_model("cpu")
        if (count := model(first_images(train)).shape[1]) != len(classes):
            raise InputError(f"the teacher {name} gives {count} logits for {len(classes)} classes")
        check_class_order(model, train, classes, name)
    return Teacher(network, shape, tuple(range(len(classes))))


def _stored(model: StoredModel, dataset: Dataset, train: Labelled) -> Teacher:
    card = model.card
    model.module()  # damaged weights are reported now, not by a worker
    if unknown := set(dataset.classes) - set(card.classes):
        raise InputError(f"the teacher in {model.folder} does not know the class {min(unknown)}")
    if card.image_shape[0] < train.image_shape[0]:
        raise InputError(f"the teacher in {model.folder} takes grey images, but these have colour")
    # Read as the teacher read its own, since under split version 1 that decides an image's name.
    version = card.settings["split_version"] if dataset.own else dataset.options.split_version
    its_own = dataset.reading(
        sizing=card.sizing, channels=card.image_shape[0], split_version=version
    )
    held_out = its_own.part("train" if dataset.makes_test else "test")
    if dataset.makes_test:
        held_out = held_out[np.isin(held_out.origins, dataset.test.origins)]
    if seen := has_seen(model, held_out, dataset.classes).sum():
        raise InputError(
            f"the teacher in {model.folder} has seen {seen:,} of this training's test images; "
            "give data with a test split of other images"
        )
    order = tuple(map(card.classes.index, dataset.classes))
    return Teacher(StoredNetwork(card.blueprint, model.weights), card.image_shape, order)


@dataclass(frozen=True)
class _WithFittedHead:
    """A pretrained network knows other classes, so it first gets a head for these."""

    name: str
    classes: int
    head: bytes

    @classmethod
    def to(
        cls, name: str, train: Labelled, classes: int, shape: tuple[int, ...]
    ) -> "_WithFittedHead":
        terminal.note(f"Fitting a head for the teacher {name}")
        some = train[:IMAGES_FOR_THE_HEAD]
        pixels = torch.tensor(np.asarray(some.pixels)).expand(-1, shape[0], -1, -1)
        with running(name):
            model = normalised_timm(name, classes)
            fit_head(model, Images(pixels, torch.tensor(some.labels)), shape[1:])
        return cls(name, classes, save(head_of(model).state_dict()))

    def __call__(self) -> nn.Module:
        model = normalised_timm(self.name, self.classes)
        head_of(model).load_state_dict(load(self.head))
        return model.to(memory_format=torch.channels_last)
