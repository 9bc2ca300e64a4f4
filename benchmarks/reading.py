"""CPU seconds to read a labels file and to find near copies, at two sizes.

python benchmarks/reading.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from moras.data.copies import Sketches, copy_pairs
from moras.data.label_files import read_own
from moras.data.labelled import Labelled
from moras.data.reading import TableOptions


def reading(count: int) -> str:
    """Five images a case, with the same names in each."""
    with tempfile.TemporaryDirectory() as folder:
        lines = ["file,label,patient_id"]
        for n in range(count):
            Path(folder, f"case{n // 5}").mkdir(exist_ok=True)
            Path(folder, f"case{n // 5}/{n % 5}.png").touch()
            lines.append(f"old/case{n // 5}/{n % 5}.png,{'ab'[n % 2]},{n // 20}")
        Path(folder, "labels.csv").write_text("\n".join(lines))
        start = time.process_time()
        assert len(read_own(Path(folder), TableOptions()).rows) == count
        return f"{count:,} rows: {time.process_time() - start:.2f} s"


def finding(count: int) -> str:
    """One noisy scene, mirrored in half of the images. A hundredth are mirrored near copies."""
    rng, copies = np.random.default_rng(0), count // 100
    scene = Image.fromarray(rng.integers(40, 216, (6, 6, 3), np.uint8)).resize((16, 16))
    pixels = np.asarray(scene).T + 8 * rng.standard_normal((count, 3, 16, 16), np.float32)
    pixels[::2] = pixels[::2, ..., ::-1]
    pixels[:copies] = pixels[-copies:, ..., ::-1] + rng.normal(0, 1, (copies, 3, 16, 16))
    images = Labelled.ordered(pixels.clip(0, 255).astype(np.uint8), np.zeros(count, np.int64))
    start = time.process_time()
    found = len(copy_pairs(Sketches.of(images)))
    return f"{count:,} images: {time.process_time() - start:.2f} s, {found} of {copies} copies"


if __name__ == "__main__":
    reading(100), finding(100)  # the imports
    print(reading(10_000), reading(100_000), finding(5_000), finding(50_000), sep="\n")
