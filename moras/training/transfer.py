"""The images of the transfer attack, made once and kept for a resumed run."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from fpbetter import train, transfer_images
from moras.errors import RunError
from moras.settings.declarations import Shared
from moras.storage.files import read_arrays, write_bytes
from moras.training.spec import TrainSpec
from moras.workers.hardware import Allocation, Hardware
from moras.workers.pool import Arrays, Failure, Task, Worker
from moras.workers.progress import watching
from search_spaces import find_architecture


def transferred(path: Path, task: Task, arrays: Arrays, hardware: Hardware, threads: int) -> Arrays:
    if not read_arrays(path):
        pool = hardware.pool(Allocation(1, threads), arrays)
        with watching(pool, "Preparing the transfer attack", total=1):
            pool.submit("source", task)
            _, images = pool.next_result()
        if isinstance(images, Failure):
            raise RunError(f"the source of the transfer attack failed: {images.reason}")
        write_bytes(path, save({"transferred": images.copy(order="C")}))
    return load_file(path)


@dataclass(frozen=True)
class MakeTransferImages:
    """Trains a source normally, at the spec's size, and attacks it on the images `scored`."""

    spec: TrainSpec
    scored: str

    @classmethod
    def beside(cls, spec: TrainSpec, settings: Shared, scored: str) -> "MakeTransferImages":
        source = spec.for_architecture(find_architecture(settings.transfer_source))
        recipe = replace(
            source.recipe,
            method="standard",
            epochs=settings.transfer_epochs,
            steps=None,
            schedule="triangular",
            learning_rate=0.1,
            label_smoothing=0,
            averaging=0,
            kernels="auto",
            optimizer="sgd",
            fit_head=False,
        )
        return cls(replace(source, recipe=recipe, teacher=None, extra=None), scored)

    def __call__(self, worker: Worker) -> NDArray[np.float32]:
        model, recipe = self.spec.new_model(worker.device), self.spec.recipe
        train(model, worker.images("train"), recipe, on_step=worker.report)
        return transfer_images(model, worker.images(self.scored), recipe.threat).numpy()
