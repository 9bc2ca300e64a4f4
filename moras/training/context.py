"""The data and the hardware that all stages of a command share."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moras.data import Dataset
from moras.data.decoding import Sizing
from moras.output.curves import Curves
from moras.settings.declarations import Shared
from moras.settings.parsing import DATASETS, sides
from moras.settings.sources import Request, Values, checked
from moras.storage.folder import RUNS
from moras.workers.hardware import Hardware, open_hardware

SHARED_DEFAULTS = Shared().model_dump()


def _shared(given: Values) -> Shared:
    return checked(Shared, {k: v for k, v in given.items() if k in Shared.model_fields})


def open_dataset(given: Values, **options: Any) -> Dataset:
    shared = _shared(given)
    if shared.image_size or shared.dataset in DATASETS:
        options["sizing"] = Sizing(*sides(shared.image_size)) if shared.image_size else None
    columns = {f"{part}_column" for part in ("image", "label", "split", "group")}
    options |= shared.model_dump(include={"stream", "classes", "labels", *columns})
    options |= {
        "near_copies": given.get("near_copies", True),
        "split_version": given.get("split_version", 2),
        "bit_depth": given.get("bit_depth"),
    }
    return Dataset(shared.dataset, shared.data_dir, **options)


@dataclass(frozen=True)
class Context:
    dataset: Dataset
    hardware: Hardware
    curves: Curves
    parent: Path = RUNS  # of the folders that are not named with --out
    stored: dict[Path, list[tuple[Path, Values]]] = field(default_factory=dict)  # read once
    trials: dict[str, Any] = field(default_factory=dict)  # of augmentations, each run once

    @classmethod
    def open(cls, given: Values, hardware: Hardware | None = None, **options: Any) -> "Context":
        """`options` are for reading the images as some model needs them."""
        shared, dataset = _shared(given), open_dataset(given, **options)
        return cls(dataset, hardware or open_hardware(shared, given), Curves(shared.tensorboard))

    @classmethod
    def of(cls, request: Request) -> "Context":
        presets = [name for name in request.presets if name not in ("demo", "cpu")]
        return cls.open(request.given | {"presets": presets})

    def as_in(self, settings: Values) -> "Context":
        """With a user's images read and split as a folder with these settings had them."""
        stored = SHARED_DEFAULTS | settings
        dataset = self.at_size(stored["image_size"]).dataset
        if dataset.own:
            dataset = dataset.reading(**{n: stored[n] for n in ("near_copies", "split_version")})
            dataset = dataset.reading(channels=1) if stored.get("grey") else dataset
            if dataset.bit_depth != stored["bit_depth"]:
                dataset = dataset.reading(bit_depth=stored["bit_depth"])
        return replace(self, dataset=dataset)

    def at_size(self, size: int | str | None) -> "Context":
        if not size:
            return self
        return replace(self, dataset=self.dataset.reading(sizing=Sizing(*sides(size))))

    def within(self, parent: Path) -> "Context":
        return replace(self, parent=parent)
