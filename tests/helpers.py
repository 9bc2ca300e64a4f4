import json
from pathlib import Path

import numpy as np
from PIL import Image

from moras.choosing.choose import choose
from moras.choosing.facts import Facts
from moras.settings.declarations import COMMANDS
from moras.settings.sources import Sources
from moras.training.context import Context
from moras.training.costs import Estimator
from moras.training.probe import Probe
from moras.workers.hardware import Hardware

ROOT = Path(__file__).parents[1]
TINY = ["--dataset", "digits", "--device", "cpu", "--channels", "4", "--cells", "2"]
TINY_SEARCH = [*TINY, "--epochs", "1", "--val-images", "64", "--budget", "6", "--population", "4"]
TINY_RETRAIN = [*TINY, "--arch", "DARTS", "--epochs", "4", "--attacks", "fgsm,pgd-10,cw"]
QUICK = ["--channels", 4, "--cells", 2, "--epochs", 1, "--attacks", "fgsm"]


def read(path):
    return json.loads(Path(path).read_text())


def candidates(folder):
    """The journal by index, without the field that differs between equal runs."""
    lines = map(json.loads, (Path(folder) / "candidates.jsonl").read_text().splitlines())
    return sorted(({**line, "seconds": None} for line in lines), key=lambda line: line["index"])


def search_results(folder):
    finalists = read(Path(folder) / "finalists.json")
    return candidates(folder), [finalist | {"latency": None} for finalist in finalists]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def coloured_images(count, seed, classes=3, size=32):
    """N x H x W x 3 noise whose brightest channel gives the class away."""
    labels = np.arange(count) % classes
    pixels = np.random.default_rng(seed).integers(100, size=(count, size, size, 3), dtype=np.uint8)
    pixels[np.arange(count), :, :, labels % 3] += 150
    return pixels, labels


def write_class_folders(folder, pixels, labels):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / f"class{label:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"class{label:02}" / f"{number}.png")


def decided(*presets, command="retrain", **flags):
    request = Sources.read(presets, {"device": "cpu"} | flags).request(COMMANDS[command], command)
    return choose(COMMANDS[command], request, Facts(Context.open(request.given)))


def timed_as(monkeypatch, timing):
    """A made-up machine, whose clock stands still. `timing` takes a network's width."""

    def measure(_self, tasks, _arrays):
        return [timing(t.spec.blueprint.channels) if isinstance(t, Probe) else None for t in tasks]

    monkeypatch.setattr(Estimator, "measure", measure)
    monkeypatch.setattr(Hardware, "seconds_in_use", 0)


def every_augmentation_pays(monkeypatch):
    def trials(_self, _settings, *augmentations):
        return np.zeros(9, int), [np.full(9, -place) for place in range(len(augmentations))]

    monkeypatch.setattr(Facts, "trials", trials)
