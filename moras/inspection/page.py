"""The page of `moras inspect`: samples of each class, and suspected copies side by side."""

import base64
import io
import os

import numpy as np

from moras.data import Dataset
from moras.data.decoding import Pixels, as_image
from moras.inspection.summary import counts, details, given_parts, short_form
from moras.output import terminal
from moras.output.parts import Content, Opening, Picture, Section

SAMPLES, MAX_CLASSES, MAX_PAIRS = 8, 200, 100


def inspection_content(dataset: Dataset) -> Content:
    lines = short_form(dataset) + details(dataset)
    warnings = [line for line in lines if line.startswith("Warning")]
    texts = [f"{line}." for line in lines if line not in warnings]
    rows = [
        {"class": name} | {split: f"{count:,}" for split, count in own.items()}
        for name, own in counts(dataset).items()
    ]
    opening = Opening(f"How {dataset.name} was read", texts, warning=". ".join(warnings) or None)
    return Content(opening, [Section("Counts", rows=rows), _samples(dataset), *_copies(dataset)])


def _samples(dataset: Dataset) -> Section:
    images, pictures = next(iter(given_parts(dataset).values())), []
    for label, name in enumerate(dataset.classes[:MAX_CLASSES]):
        if len(rows := np.flatnonzero(images.labels == label)[:SAMPLES]):
            pictures.append(_strip(list(np.asarray(images[rows].pixels)), name))
    text = f"The images are shown at {terminal.size(images.image_shape)}."
    return Section("Samples of each class", [text], pictures=pictures)


def _copies(dataset: Dataset) -> list[Section]:
    parts, pictures = given_parts(dataset), []
    places: dict[int, list[tuple[str, int]]] = {}
    for split, part in parts.items():
        for row, own in enumerate(part.hashes.tolist()):
            places.setdefault(own, []).append((split, row))
    near = dataset.groups.pairs.tolist() if dataset.groups else []
    pairs = [[places[one][0], places[other][0]] for one, other in near]
    pairs += [[own[0], own[-1]] for own in places.values() if len(own) > 1]
    pairs.sort(key=lambda pair: pair[0][0] == pair[1][0])  # those across splits matter most
    for pair in pairs[:MAX_PAIRS]:
        images = [parts[split][row : row + 1] for split, row in pair]
        root = os.fsencode(f"{dataset.images.table.root}{os.sep}")
        names = (os.fsdecode(image.origins[0].removeprefix(root)) for image in images)
        pictures.append(_strip([np.asarray(i.pixels)[0] for i in images], " and ".join(names)))
    text = (
        f"These are {len(pictures):,} of {len(pairs):,} pairs. If they show different things, "
        "give --no-near-copies."
    )
    return [Section("Suspected copies", [text], pictures=pictures)] if pairs else []


def _strip(images: list[Pixels], caption: str) -> Picture:
    """The images in a row, with a white line between them."""
    padded = [np.pad(image, [(0, 0), (0, 0), (0, 2)], constant_values=255) for image in images]
    strip, file = as_image(np.concatenate(padded, 2)), io.BytesIO()
    strip.save(file, "JPEG", quality=92)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {strip.width} {strip.height}">'
        '<image width="100%" height="100%" '
        f'href="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"/></svg>'
    )
    return Picture(svg.encode(), caption)
