"""One known data set, written in random layouts, names, spellings and encodings."""

import json
import random
import re
import shlex
from pathlib import Path

import pandas
import pytest
from helpers import coloured_images
from PIL import Image

from moras import InputError
from moras.data.label_files import read_own
from moras.data.reading import TableOptions

PIXELS, NUMBERS = coloured_images(24, 0, size=4)
SPLITS = ["train"] * 12 + ["val"] * 6 + ["test"] * 6
CLASSES = [("cat", "dog", "red fox"), ("Brötchen", "Käse", "Öl"), ("0", "1", "2"), ("a", "A", "-")]
SPELLINGS = {
    "train": ["train", "Training", "trn"],
    "val": ["val", "Valid", "validation", "dev"],
    "test": ["test", "Testing", "holdout"],
}


def write_table(rng, path, rows):
    frame = pandas.DataFrame(rows)
    frame = frame[rng.sample(list(frame), len(frame.columns))]
    kind = rng.choice([".csv", ".csv", ".tsv", ".jsonl", ".parquet"])
    path = path.with_name(path.name + kind)
    if kind == ".parquet":
        frame.to_parquet(path)
    elif kind == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    else:
        separator = "\t" if kind == ".tsv" else rng.choice(",;")
        text = frame.to_csv(sep=separator, index=rng.random() < 0.3, lineterminator="\n")
        text = (rng.choice(["", "", "Our photos\n\n"]) + text).replace(
            "\n", rng.choice(["\n", "\r\n"])
        )
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return path


def write_data(rng, root):
    """Returns each file's true label and split, and whether a second reading was planted."""
    names = rng.choice(CLASSES)
    labels = [names[number] for number in NUMBERS]
    spelled = {split: rng.choice(own) for split, own in SPELLINGS.items()}
    labelled_by = rng.choice(["folders", "column", "column", "one-hot"])
    split_by = rng.choice(["folders", "column", "marks", "files"])
    stem, inner = rng.choice(["{}", "{:04}", "IMG_{}", "é {}"]), rng.choice(["", "images", "parts"])
    files = []
    for n, (label, split) in enumerate(zip(labels, SPLITS, strict=True)):
        folder = root / (spelled[split] if split_by == "folders" else "")
        folder /= label if labelled_by == "folders" else inner.replace("parts", f"part_{n % 2}")
        folder.mkdir(parents=True, exist_ok=True)
        files.append(folder / f"{stem.format(n)}.png")
        Image.fromarray(PIXELS[n]).save(files[-1])

    cell = rng.choice(
        [
            lambda file: file.name,
            lambda file: file.name.upper(),
            lambda file: file.stem,
            lambda file: str(file.relative_to(root)),
            lambda file: "C:\\data\\" + str(file.relative_to(root)).replace("/", "\\"),
        ]
    )
    image = rng.choice(["file", "File Name", "image_id", "Bild"])
    label_column, split_column = rng.choice(["label", "Class", "Art"]), rng.choice(["split", "use"])
    has_remarks, rows = rng.random() < 0.5, []
    for n, (file, label, split) in enumerate(zip(files, labels, SPLITS, strict=True)):
        row = {image: cell(file)} | ({"remark": f"seen {n} times, or so"} if has_remarks else {})
        row |= {label_column: label} if labelled_by == "column" else {}
        row |= {name: int(name == label) for name in names} if labelled_by == "one-hot" else {}
        row |= {split_column: spelled[split]} if split_by == "column" else {}
        row |= (
            {f"is_{s}": s.startswith(split) for s in ("valid", "test")}
            if split_by == "marks"
            else {}
        )
        rows.append(row)
    if split_by == "files":
        pattern = rng.choice(["{}", "{}_labels", "flowers-{}-v2"])
        for split, word in spelled.items():
            own = [row for row, s in zip(rows, SPLITS, strict=True) if s == split]
            write_table(rng, root / pattern.format(word), rng.sample(own, len(own)))
    elif (labelled_by, split_by) != ("folders", "folders"):
        write_table(
            rng, root / rng.choice(["labels", "metadata", "export 2"]), rng.sample(rows, 24)
        )

    wrong = [{"file": f.name, "class": labels[n - 1]} for n, f in enumerate(files)]
    strays = {
        rng.choice(["scores", "test_run"]): [row | {"confidence": 0.9} for row in wrong],
        "sample_submission": wrong,
        "train_log": [{"epoch": epoch + 100, "loss": 1 / epoch} for epoch in range(1, 5)],
        "legend": [{"id": number, "name": name} for number, name in enumerate(names)],
    }
    for name in rng.sample(list(strays), rng.randrange(4)):
        write_table(rng, root / name, strays[name])
    # Numbers that only rename the folders are no second reading.
    if is_planted := rng.random() < 0.25 and (labelled_by != "folders" or names[0] != "0"):
        write_table(rng, root / "second opinion", wrong)
    return {str(f): pair for f, *pair in zip(files, labels, SPLITS, strict=True)}, is_planted


def reading(root, **options):
    rows = read_own(root, TableOptions(**options)).rows
    return {origin: [row.label, row.split] for origin, row in rows.items()}


@pytest.mark.parametrize("seed", range(100))
def test_the_true_labels_and_splits_are_read_or_a_flag_that_works_is_named(seed):
    root = Path("data").resolve()
    truth, is_planted = write_data(random.Random(seed), root)
    if not is_planted:
        assert reading(root) == truth
        return
    with pytest.raises(InputError, match="; give --labels") as refusal:
        reading(root)
    choices = re.split(" or (?=--)", str(refusal.value).rpartition("; give ")[2])
    readings = [reading(root, labels=tuple(shlex.split(flags)[1::2])) for flags in choices]
    assert readings.count(truth) == 1
