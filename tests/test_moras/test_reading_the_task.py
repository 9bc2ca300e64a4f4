"""What moras concludes from a user's images: copies, splits and bit depth."""

import csv
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, coloured_images, read, write_class_folders
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from moras.data import Dataset, Labelled
from moras.data.copies import Sketches, components, copy_pairs
from moras.data.decoding import Sizing, decode, survey, upright_size
from moras.data.first_copies import with_copies_grouped

RNG = np.random.default_rng(0)
PHOTO = load_sample_image("china.jpg")[150:]
CROPS = [PHOTO[y : y + 64, x : x + 64] for y in range(0, 200, 64) for x in range(0, 512, 64)]


def labelled(images, labels):
    pixels = np.clip(images, 0, 255).astype(np.uint8)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    return Labelled.ordered(pixels, np.array(labels))


def resaved(pixels, quality, side=64):
    Image.fromarray(pixels).resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file).resize((64, 64)))


def first_groups(images, labels):
    return len(set(with_copies_grouped([labelled(images, labels)], None)[0].groups))


def groups_in(images, labels):
    sketches = Sketches.of(labelled(images, labels))
    hashes = np.unique(sketches.hashes)
    return components(len(hashes), hashes.searchsorted(copy_pairs(sketches))).max() + 1


both_versions = pytest.mark.parametrize("groups_in", [first_groups, groups_in])


@both_versions
def test_resaved_and_resized_copies_make_one_group_each(groups_in):
    copies = [each for c in CROPS for each in (c, resaved(c, 70), resaved(c, 90, side=48))]
    assert groups_in(copies, np.arange(len(copies)) // 3 % 2) == len(CROPS)


@both_versions
def test_a_few_photos_with_many_copies_each_are_grouped_too(groups_in):
    copies = [resaved(crop, quality) for crop in CROPS[8:13] for quality in range(82, 96)]
    assert groups_in(copies, [0] * len(copies)) == 5


def test_mirrored_and_turned_copies_are_found_in_a_large_class():
    photos = [
        np.asarray(Image.fromarray(p).resize((24, 24))) for p in coloured_images(600, 0, size=8)[0]
    ]
    copies = [
        np.rot90(p[:, :: 1 - n % 2 * 2], n // 2) + RNG.normal(0, 2, p.shape)
        for n, p in enumerate(photos)
    ]
    assert groups_in([*photos, *copies], [0] * 1200) == 600


def test_different_things_before_one_backdrop_are_no_copies():
    backdrop = np.linspace(80, 180, 64)[:, None, None] + np.zeros((64, 64, 3))
    faint = [backdrop + (crop - crop.mean((0, 1))) / 12 for crop in CROPS[8:12]]
    assert groups_in([*faint, *CROPS], [0] * (4 + len(CROPS))) == 4 + len(CROPS)


@both_versions
def test_images_that_only_look_alike_are_not_joined(groups_in):
    digits = load_digits()
    assert groups_in(digits.images * 255 / 16, digits.target) == len(digits.target)
    conveyor = np.repeat(CROPS[:3], 40, 0) + RNG.normal(0, 2, (120, 64, 64, 3))
    assert groups_in(conveyor, [0] * 120) == 120


def test_copies_stay_in_one_split_and_are_never_scored_as_new(moras):
    for number, crop in enumerate(CROPS):
        Path(f"own/{number % 2}").mkdir(parents=True, exist_ok=True)
        for quality in (95, 85, 75):
            Image.fromarray(crop).save(f"own/{number % 2}/{number}_{quality}.jpg", quality=quality)
    words = ["--arch", "DARTS", *QUICK, "--epochs", 8, "--image-size", 16, "--no-checks"]
    moras("retrain", "--dataset", "own", *words, "--out", "m")
    rows = list(csv.DictReader(Path("m/split.csv").read_text().splitlines()))
    assert len({(row["file"].split("_")[0], row["split"]) for row in rows}) == len(CROPS)
    assert len(rows) > 0.9 * 3 * len(CROPS)
    for number, crop in enumerate(CROPS):
        Path(f"new/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop).save(f"new/{number % 2}/{number}.jpg", quality=60)
    moras("evaluate", "m", "--dataset", "new", "--attacks", "fgsm", "--no-checks")
    held_out = {row["file"].split("_")[0] for row in rows if row["split"] == "test"}
    assert read("m/evaluation.json")["images"] == len(held_out)


@pytest.mark.parametrize(
    "names", [("train_split", "test_split"), ("TrainV2", "EvalV2"), ("trn_augmented", "test")]
)
def test_splits_under_other_names_are_not_classes(names):
    for seed, name in enumerate(names):
        write_class_folders(Path("own", name), *coloured_images(30 - 15 * seed, seed, size=8))
    dataset = Dataset(str(Path("own").resolve()), None)
    assert (len(dataset.classes), len(dataset.available), len(dataset.test)) == (3, 30, 15)


def test_classes_that_contain_a_splits_name_stay_classes():
    for seed, name in enumerate(["train_station", "test_tube", "zoo"]):
        write_class_folders(Path("own", name), *coloured_images(9, seed, size=8))
    assert Dataset(str(Path("own").resolve()), None).classes == [
        "test_tube",
        "train_station",
        "zoo",
    ]


def test_twelve_bit_files_train_evaluate_and_predict_like_eight_bit_ones(moras):
    pixels, labels = coloured_images(60, 0, size=8)
    pixels = pixels[..., 0] // (1 + labels[:, None, None].astype(np.uint8) // 2 * 3)
    write_class_folders(Path("eight"), pixels, labels)
    write_class_folders(Path("twelve"), (pixels * (4095 / 255)).round().astype(np.uint16), labels)
    for name in ("eight", "twelve"):
        words = ["--arch", "DARTS", *QUICK, "--epochs", 8, "--no-checks", "--out", f"m-{name}"]
        moras("retrain", "--dataset", name, *words)
    assert (
        Path("m-eight/model.safetensors").read_bytes()
        == Path("m-twelve/model.safetensors").read_bytes()
    )
    assert "4095 as white" in read("m-twelve/model.json")["preprocessing"]
    expected = read("m-eight/evaluation.json")["data"]
    moras("evaluate", "m-eight", "--dataset", "twelve", "--attacks", "fgsm", "--no-checks")
    assert read("m-eight/evaluation.json")["data"] == expected
    dark = (
        moras("predict", f"m-{n}", f"{n}/class02/2.png").out.split()[-2:]
        for n in ("eight", "twelve")
    )
    assert next(dark) == next(dark)


def test_deep_colours_and_a_hot_pixel_keep_their_brightness():
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    values = (CROPS[9][:8, :8] * (4095 / 255)).round().astype(">u2")
    values[0, 0] = 65535, 4095, 4095
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    Path("a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    assert survey("a.png") == (8, 8, 12)
    pixels = decode("a.png", Sizing(8, 8, bit_depth=12)).transpose(1, 2, 0)
    assert np.array_equal(pixels[1:], CROPS[9][1:8, :8])
    assert pixels[0, 0].tolist() == [255] * 3


def test_a_turned_tiff_is_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (9, 5)).save("a.tif", exif=exif)
    assert upright_size("a.tif") == decode("a.tif").shape[1:] == (9, 5)
