"""Made-up inputs for benchmarks that measure time, not accuracy."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from search_spaces import find_space


def write_images(folder: Path, count: int, side: int, seed: int = 0) -> Path:
    """Three classes of noise, each a little brighter in one channel."""
    pixels = np.random.default_rng(seed).integers(200, size=(count, side, side, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        image[..., number % 3] += 55
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(number % 3) / f"{number}.png")
    return folder


def lengthen_journal(search: Path, count: int) -> None:
    """Replaces a search's candidates with `count` of random genes and accuracies."""
    rng = np.random.default_rng(0)
    real = json.loads((search / "candidates.jsonl").read_text().splitlines()[0]) | {"status": "ok"}
    asked = [{"index": index, "genes": find_space("darts").random(rng)} for index in range(count)]
    finished = [
        real | line | {"accuracy": {name: rng.random() for name in real["accuracy"]}}
        for line in asked
    ]
    for name, lines in (("asked.jsonl", asked), ("candidates.jsonl", finished)):
        (search / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
