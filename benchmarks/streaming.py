"""Retrains on made-up images in ImageNet's layout, then on ten times as many, with peak memory."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from commands import peak_memory, run_moras
from PIL import Image

WORDS = (
    "retrain --dataset imagenet --space nb201 --arch 000200 --channels 2 --cells 1 --epochs 1 "
    "--batch-size 32 --val-images 64 --attacks fgsm --test-images 64 --device cpu --workers 1"
)


def write_images(folder: Path, count: int, rng: np.random.Generator) -> None:
    for number in range(count):
        pixels = rng.integers(100, size=(16, 20, 3), dtype=np.uint8)
        pixels[..., number % 3] += 150
        (folder / f"n{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((320, 256)).save(folder / f"n{number % 3}/{number}.JPEG")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600)
    fewer, rng = parser.parse_args().images, np.random.default_rng(0)
    for count in (fewer, 10 * fewer):
        with tempfile.TemporaryDirectory() as name:
            write_images(Path(name, "train"), count, rng)
            write_images(Path(name, "val"), 64, rng)
            with peak_memory() as peak:
                run_moras(*WORDS.split(), data_dir=name, out=f"{name}/model", checks=False)
        print(f"{count:,} images: {peak[0] / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
