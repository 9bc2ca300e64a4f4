"""The model that is evaluated, and the images that it may be scored on."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fpbetter.scoring import CPU_BATCH
from moras.data import Dataset, Labelled
from moras.errors import InputError, one_line
from moras.evaluation.networks import ForeignNetwork, Network, StoredNetwork
from moras.output import terminal
from moras.training.model import StoredModel
from moras.training.splits import read_split
from search_spaces.memory import module_bytes, rough_bytes


@dataclass(frozen=True)
class TargetModel:
    name: str
    network: Network
    fingerprint: str
    classes: list[str]
    scored: Labelled  # labelled in the order of the model's logits
    bytes_needed: float
    stored: StoredModel | None

    @classmethod
    def of_stored(cls, model: StoredModel, dataset: Dataset, split: str) -> "TargetModel":
        model.module()  # damaged weights are reported now, not by a worker
        card = model.card
        check_classes(model, dataset)
        images = (
            unseen_images(model, dataset) if split == "test" else own_images(model, dataset, split)
        )
        check_shape(model, images)
        numbers = np.array([card.classes.index(name) for name in dataset.classes])
        scored = replace(images, labels=numbers[images.labels])
        network, need = (
            StoredNetwork(card.blueprint, model.weights),
            rough_bytes(card.blueprint, card.image_shape, CPU_BATCH),
        )
        return cls(card.name, network, network.fingerprint(), card.classes, scored, need, model)

    @classmethod
    def of_foreign(cls, source: str | nn.Module, dataset: Dataset, split: str) -> "TargetModel":
        """It was trained on none of a folder that has no splits, so all of that is scored."""
        name, network = foreign_name(source), ForeignNetwork(source)
        if split != "test":
            raise InputError(f"--split val needs a model that moras trained, which {name} is not")
        scored = dataset.part("train") if dataset.makes_test else dataset.test
        x = torch.from_numpy(np.asarray(scored[:2].pixels)) / 255
        try:
            model = network.new_model("cpu")
            with torch.no_grad():
                shape = tuple(model(x).shape)
            need, fingerprint = (
                module_bytes(model, scored.image_shape, CPU_BATCH),
                network.fingerprint(),
            )
        except Exception as error:  # a user's code can raise anything
            raise InputError(f"cannot run the model {name}: {one_line(error)}") from None
        if shape != (len(x), len(dataset.classes)):
            raise InputError(
                f"{name} gives logits of shape {shape} for {len(x)} images, "
                f"but {dataset.name} has {len(dataset.classes)} classes"
            )
        return cls(name, network, fingerprint, dataset.classes, scored, need, None)


def foreign_name(source: str | nn.Module) -> str:
    return source if isinstance(source, str) else type(source).__name__


def check_classes(model: StoredModel, dataset: Dataset) -> None:
    if unknown := set(dataset.classes) - set(model.card.classes):
        raise InputError(
            f"the model in {model.folder} was trained on other classes than {min(unknown)}"
        )


def check_shape(model: StoredModel, images: Labelled) -> None:
    if images.image_shape != model.card.image_shape:
        raise InputError(
            f"the model in {model.folder} takes images of the shape {model.card.image_shape}, "
            f"not {images.image_shape}"
        )


def unseen_images(model: StoredModel, dataset: Dataset) -> Labelled:
    """Whatever has been added to the data since, the model is never scored on what it has seen."""
    recorded = read_split(model.folder)
    seen = {*recorded.get("train", ()), *recorded.get("val", ())}
    if dataset.makes_test and not recorded:
        raise InputError(f"without {model.folder / 'split.json'}, give data with a test split")
    images = dataset.part("train") if dataset.makes_test else dataset.test
    if dataset.makes_test and len(own := images.named(recorded.get("test", ()))):
        if not seen.isdisjoint(images.hex_hashes()):  # its own data, and not a folder of new images
            images = own
        if len(images) < len(recorded["test"]):
            terminal.note(f"Only {len(own):,} of the model's test images are in {dataset.folder}")
    if seen.intersection(names := images.hex_hashes()):
        images = images.named([name for name in names if name not in seen])
        terminal.note(f"Leaving out {len(names) - len(images):,} images that the model has seen")
    if not len(images):
        raise InputError(f"{dataset.folder} holds no test images that are new to the model")
    return images


def own_images(model: StoredModel, dataset: Dataset, split: str) -> Labelled:
    """The images that the model was trained on, or chosen on."""
    names = read_split(model.folder).get(split, ())
    images = dataset.part(split if dataset.has(split) else "train").named(names)
    if not names or len(images) < len(names):
        lack = f"{dataset.folder} lacks some of them" if names else "it has none on record"
        raise InputError(
            f"this needs the {split} images of the model in {model.folder}, but {lack}"
        )
    return images
