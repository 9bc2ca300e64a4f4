"""The model that is evaluated, with the images that it is scored on."""

from dataclasses import dataclass, replace

from fpbetter.batching import scoring_batch_size
from fpbetter.blocks import is_built_in
from moras.data import Dataset, Labelled
from moras.errors import InputError
from moras.evaluation.adapter import find_quirks, first_images
from moras.evaluation.networks import Network, StoredNetwork
from moras.evaluation.scored import Scored, for_stored_model, in_class_order
from moras.settings.declarations import Shared
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Values
from moras.training.context import Context
from moras.training.model import StoredModel
from search_spaces.memory import rough_bytes


@dataclass(frozen=True)
class TargetModel:
    name: str
    network: Network
    fingerprint: str
    classes: list[str]
    scored: Scored  # labelled in the order of the model's logits
    bytes_needed: float
    stored: StoredModel | None

    @classmethod
    def of_stored(cls, model: StoredModel, dataset: Dataset, split: str) -> "TargetModel":
        module = model.module()  # damaged weights are reported now, not by a worker
        card, network = model.card, StoredNetwork(model.card.blueprint, model.weights)
        check_classes(dataset, card.classes, f"the model in {model.folder}")
        scored = for_stored_model(model, dataset, split)
        check_shape(model, scored.images)
        scored = replace(
            scored, images=in_class_order(scored.images, dataset.classes, card.classes)
        )
        if not (is_built_in(module) or card.blueprint.architecture.config):
            network = replace(network, quirks=find_quirks(module, first_images(scored.images)))
        need = rough_bytes(
            card.blueprint, card.image_shape, scoring_batch_size("cpu", card.image_shape)
        )
        return cls(card.name, network, network.fingerprint(), card.classes, scored, need, model)


def carried_settings(model: StoredModel) -> Values:
    """The settings that an evaluation takes from the model."""
    settings = model.card.settings
    carried = {name: settings[name] for name in names_in(Shared, Scope.FROM_MODEL)}
    if carried["bit_depth"] == 8:  # it has never seen a 16-bit file, so the new ones decide
        del carried["bit_depth"]
    return carried


def context_for(model: StoredModel, given: Values) -> Context:
    """Other data than the model's own has other labels files, and may lack its columns."""
    sizing, own = model.card.sizing, carried_settings(model)
    same = [name for name in own if name.endswith("_column") and given.get(name) == own[name]]
    if given["dataset"] == own["dataset"]:
        same = []
    elif list(given.get("labels") or ()) == own["labels"]:
        given = given | {"labels": None}
    return Context.open(given, sizing=sizing, channels=sizing.channels, inherited=tuple(same))


def check_classes(dataset: Dataset, classes: list[str], model: str) -> None:
    if unknown := set(dataset.classes) - set(classes):
        raise InputError(
            f"{model} was trained on other classes than {min(unknown)}; "
            "name those to score with --classes"
        )


def check_shape(model: StoredModel, images: Labelled) -> None:
    if images.image_shape != model.card.image_shape:
        raise InputError(
            f"the model in {model.folder} takes images of the shape {model.card.image_shape}, "
            f"not {images.image_shape}"
        )
