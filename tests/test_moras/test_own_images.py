import csv
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, coloured_images, read, write_class_folders
from PIL import Image, ImageOps

from moras.data import Dataset
from moras.data.decoding import Sizing, decode
from moras.settings.parsing import dataset_label

PIXELS, LABELS = coloured_images(90, seed=0, size=8)
RGB = PIXELS[0]
GREY = RGB[..., 0]
THREE_GREYS = np.dstack([GREY] * 3)


def opened(path="own", **options):
    return Dataset(str(Path(path).resolve()), None, **options)


def everything(dataset):
    split = dataset.split(None, dataset.max_val_images)
    return dataset.classes, split.fingerprint(), dataset.test.fingerprint()


@pytest.fixture
def own():
    write_class_folders(Path("own"), PIXELS, LABELS)
    return Path("own")


def turned():
    image, exif = Image.fromarray(np.rot90(RGB)), Image.Exif()
    exif[0x0112] = 6
    return image, {"exif": exif}


def with_palette():
    """Each pixel has an entry of its own, since Pillow's `quantize` may change colours."""
    image = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    image.putpalette(RGB.tobytes())
    return image, {}


def half_transparent():
    alpha = np.full((8, 8, 1), 255, np.uint8)
    alpha[:4] = 0
    return Image.fromarray(np.concatenate([RGB, alpha], 2)), {}


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("a.png", lambda: (Image.fromarray(GREY), {}), THREE_GREYS),
        ("a.png", lambda: (Image.fromarray(GREY).convert("LA"), {}), THREE_GREYS),
        ("a.png", with_palette, RGB),
        ("a.gif", with_palette, RGB),
        ("a.png", lambda: (Image.fromarray(RGB).convert("RGBA"), {}), RGB),
        ("a.png", half_transparent, np.concatenate([np.full((4, 8, 3), 255), RGB[4:]])),
        ("a.tif", lambda: (Image.fromarray(RGB).convert("CMYK"), {}), RGB),
        ("a.png", lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}), THREE_GREYS),
        ("a.pgm", lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}), THREE_GREYS),
        (
            "a.tif",
            lambda: (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), {}),
            THREE_GREYS,
        ),
        ("a.tif", lambda: (Image.fromarray(GREY.astype(np.float32) / 255), {}), THREE_GREYS),
        ("a.png", turned, RGB),
        ("a.webp", lambda: (Image.fromarray(RGB), {"lossless": True}), RGB),
    ],
)
def test_every_kind_of_file_gives_the_pixels_that_it_shows(name, make, expected):
    image, options = make()
    image.save(name, **options)
    assert np.array_equal(decode(name, Sizing(8, 8)).transpose(1, 2, 0), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_even_beside_a_sloppy_tag(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "72"
    Image.fromarray(RGB[:5]).save("clean.jpg", exif=exif)
    # The maker's text becomes the resolution, which should be a fraction.
    Path("a.jpg").write_bytes(
        Path("clean.jpg").read_bytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    )
    expected = np.asarray(ImageOps.exif_transpose(Image.open("clean.jpg")))
    assert np.array_equal(decode("a.jpg").transpose(1, 2, 0), expected)


def test_a_cmyk_jpeg_keeps_its_colours():
    Image.new("RGB", (8, 8), (200, 40, 90)).convert("CMYK").save("a.jpg")
    assert np.allclose(decode("a.jpg")[:, 4, 4], (200, 40, 90), atol=3)


def test_missing_splits_are_stratified_and_keep_exact_pixels(own):
    dataset = opened()
    split = dataset.split(None, 15)
    parts = (split.train, split.val, dataset.test)
    assert [np.bincount(part.labels).tolist() for part in parts] == [[19] * 3, [5] * 3, [6] * 3]
    stored = {image.tobytes() for part in parts for image in part.pixels}
    assert stored == {image.tobytes() for image in PIXELS.transpose(0, 3, 1, 2)}


def test_clutter_names_and_nesting_change_nothing(own):
    before = everything(opened())
    for name in (
        ".git/a/b.png",
        "__MACOSX/class00/a.png",
        "class00/.cache/a.png",
        "class01/._1.png",
    ):
        (own / name).parent.mkdir(parents=True, exist_ok=True)
        (own / name).write_text("x")
    for name in ("README.md", "class00/Thumbs.db", "runs/search-own/run.json", "out/run.json"):
        (own / name).parent.mkdir(parents=True, exist_ok=True)
        (own / name).write_text("x")
    (own / "class00/0.png").rename(own / "class00/Été à Noël.PNG")
    (own / "class00/2019").mkdir()
    (own / "class00/3.png").rename(own / "class00/2019" / os.fsdecode(b"caf\xe9.png"))
    assert everything(opened()) == before


@pytest.mark.parametrize(
    ("sizes", "given", "shape"),
    [
        ([(20, 36)], None, (20, 36)),
        ([(64, 64)], None, (64, 64)),
        ([(65, 65)], None, (32, 32)),
        ([(8, 8), (90, 17)], None, (32, 32)),
        ([(8, 8), (90, 17)], Sizing(12, 12), (12, 12)),
    ],
)
def test_the_working_size(sizes, given, shape):
    for number in range(12):
        height, width = sizes[number % len(sizes)]
        Path(f"own/{number // 6}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, height), (number, 0, 0)).save(f"own/{number // 6}/{number}.jpg")
    assert opened("own", sizing=given).part("train").image_shape == (3, *shape)


def test_given_splits_are_kept_and_labels_follow_names():
    for split, rows in (("Train", slice(60)), ("valid", slice(60, 75)), ("test", slice(75, 90))):
        write_class_folders(Path("own", split), PIXELS[rows], LABELS[rows])
        form = "NFD" if split == "test" else "NFC"
        Path("own", split, "class02").rename(Path("own", split, unicodedata.normalize(form, "é")))
    shutil.rmtree("own/test/class00")
    shutil.copy("own/valid/class00/0.png", "own/Train/class00/copy.png")
    shutil.copy("own/test/class01/1.png", "own/Train/class01/copy.png")
    Path("own/test").rename("own/seg_test_set")
    dataset = opened()
    split = dataset.split(None, dataset.max_val_images)
    assert (len(split.train), len(split.val), len(dataset.test), split.kept_out) == (60, 15, 10, 2)
    assert dataset.classes == ["class00", "class01", "é"]
    assert np.array_equal(dataset.test.pixels.mean((2, 3)).argmax(1), dataset.test.labels)


def test_a_class_may_be_called_train(own):
    (own / "class00").rename(own / "train")
    assert opened().classes == ["class01", "class02", "train"]


def test_a_thousand_classes_all_keep_training_images():
    labels = np.repeat(np.arange(1000), np.arange(1000) % 5 + 1)
    np.savez("own.npz", images=coloured_images(len(labels), 0, size=4)[0], labels=labels)
    dataset = opened("own.npz")
    assert len(set(dataset.split(None, dataset.max_val_images).train.labels)) == 1000


@pytest.mark.parametrize(
    "arrays",
    [
        {
            "images": PIXELS,
            "labels": LABELS,
            "classes": ["class00", "class01", "class02"],
            "paths": LABELS.astype(object),
        },
        {"X": PIXELS.transpose(0, 3, 1, 2) / 255, "y": [f"class0{n}" for n in LABELS]},
        {
            "x_train": PIXELS.astype(np.int64),
            "y_train": np.char.add(b"class0", LABELS.astype("S1")),
        },
        {
            "train_images": (PIXELS / 255).astype(np.float16),
            "train_labels": LABELS[:, None] * 1.0,
            "class_names": [b"class00", b"class01", b"class02"],
        },
    ],
)
def test_an_npz_file_gives_what_the_folders_do(own, arrays):
    np.savez_compressed("own.npz", **arrays)
    assert everything(opened("own.npz")) == everything(opened())


def leave_one_class(own):
    for name in ("class01", "class02"):
        shutil.rmtree(own / name)


def rename(own, **names):
    for old, new in names.items():
        (own / old).rename(own / new)


def with_splits(own, *extra):
    own.rename("train")
    own.mkdir()
    Path("train").rename(own / "train")
    for name in extra:
        (own / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(own / name)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda own: (own / "class00/0.png").write_text("x"), "class00/0.png"),
        (lambda own: os.truncate(own / "class00/0.png", 80), "class00/0.png"),
        (lambda own: (own / "class00/gone.png").symlink_to("nowhere"), "gone.png"),
        (lambda own: (own / "class00/IMG.HEIC").write_text("x"), "IMG.HEIC"),
        (lambda own: (own / "class00/loop").symlink_to("."), "circles"),
        (lambda own: (own / "class00/big.pbm").write_bytes(b"P4 20000 20000 "), "exceeds limit"),
        (lambda own: (own / "empty").mkdir(), "empty holds no images"),
        (leave_one_class, "a single class, class00"),
        (
            lambda own: [shutil.rmtree(each) for each in list(own.iterdir())],
            "holds no class folders",
        ),
        (lambda own: with_splits(own, "test/other/a.png"), "has the class other"),
        (lambda own: with_splits(own, "val/a.png"), "no folder for each class"),
        (lambda own: with_splits(own, "training_set/a/a.png"), "both"),
        (lambda own: rename(own, class00="train", class01="test"), "splits without classes"),
        (lambda own: [(own / "class00" / n).mkdir() for n in ("train", "test")], "splits without"),
        (lambda own: with_splits(own, "bus/a.png"), "looks like a split"),
        (lambda own: [p.unlink() for p in own.glob("*/*.png") if int(p.stem) > 5], "at least 10"),
    ],
)
def test_a_mistake_in_a_folder_is_named_before_any_training(own, refused, damage, cause):
    damage(own)
    assert cause in refused("run", "--dataset", own)
    assert not Path("runs").exists()


@pytest.mark.parametrize(("limit", "most"), [("MAX_IMAGES", 89), ("MAX_CLASSES", 2)])
def test_a_folder_past_a_limit_is_refused_unread(own, refused, monkeypatch, limit, most):
    monkeypatch.setattr(f"moras.data.rows.{limit}", most)
    monkeypatch.delattr("moras.data.decoding.opened")
    assert "limit" in refused("run", "--dataset", own)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": PIXELS / 2, "labels": LABELS}, "ranges from 0 to 124.5"),
        ({"images": PIXELS / 128 - 1, "labels": LABELS}, "not normalised"),
        ({"images": PIXELS.astype(int) * 2, "labels": LABELS}, "0..255"),
        ({"images": PIXELS * np.nan, "labels": LABELS}, "nan"),
        ({"images": PIXELS.reshape(90, -1), "labels": LABELS}, "shape (90, 192)"),
        ({"images": PIXELS, "labels": LABELS[1:]}, "not one label"),
        ({"images": PIXELS, "labels": LABELS / 2}, "integers or class names"),
        ({"images": PIXELS, "labels": LABELS * 0}, "single class"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "own.npz is pickled"),
        ({"images": PIXELS // 200, "labels": LABELS}, "span only 1 of 255"),
        ({f"arr_{n}": (PIXELS, LABELS)[n % 2] for n in range(4)}, "x_train, y_train"),
        ({"images": PIXELS, "labels": LABELS, "classes": list("abcd")}, "d has no training images"),
        ({"images": PIXELS, "labels": LABELS, "x_test": PIXELS}, "x_test has no partner"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS, "y_test": LABELS + 1}, "label 3"),
        ({"pictures": PIXELS}, "it has pictures"),
    ],
)
def test_a_mistake_in_an_npz_file_is_named(refused, arrays, cause):
    np.savez("own.npz", **arrays)
    assert cause in refused("search", "--dataset", "own.npz")


def test_presets_adapt_to_few_uneven_images_but_flags_do_not(own, moras):
    for path in list((own / "class00").iterdir())[:20]:
        path.unlink()
    words = ["retrain", "--dataset", own, "--arch", "DARTS", "--device", "cpu", "--cells", 1]
    out = moras(*words, "--dry-run", "--verbose").out
    for line in ("epochs = 214", "batch_size = 16", "balance = true", "stem_stride = 1"):
        assert f"  {line}\n" in out
    out = moras(*words, "--epochs", 2, "--no-flip", "--dry-run", "--verbose").out
    assert "  epochs = 2\n" in out
    assert "  flip = false\n" in out


def test_an_evaluation_keeps_the_split_whatever_happens_to_the_folder(own, moras, refused):
    shutil.copytree(own / "class00", own / "class00" / "copies")
    words = ["--arch", "DARTS", *QUICK, "--epochs", 8, "--no-checks", "--out", "m"]
    moras("retrain", "--dataset", own, *words)
    first, split = read("m/evaluation.json"), read("m/split.json")
    assert not set(split["train"]) & {*split["val"], *split["test"]}
    own.rename("moved")
    assert "8 of 8 epochs are done" in moras("retrain", "--dataset", "moved", *words).err
    write_class_folders(Path("new"), *coloured_images(30, 1, size=8))
    shutil.copytree("new/class01", "moved/class01/more")
    assert "other data" in refused("retrain", "--dataset", "moved", *words)
    scoring = ["evaluate", "m", "--attacks", "fgsm", "--no-checks", "--dataset"]
    moras(*scoring, "moved")
    again = read("m/evaluation.json")
    assert (again["data"], again["accuracy"]) == (first["data"], first["accuracy"])

    shutil.rmtree("new/class00")
    rows = csv.DictReader(Path("m/split.csv").read_text().splitlines())
    shutil.copy(Path("moved", next(rows)["file"]), "new/class01/seen.png")
    moras(*scoring, "new")
    result = read("m/evaluation.json")
    assert [row["images"] for row in result["per_class"]] == [0, 10, 10]
    assert result["accuracy"]["clean"] > 0.9
    Path("seen").mkdir()
    Path("moved").rename("seen/test")
    assert "that the model has seen" in moras(*scoring, "seen").out


def test_copies_of_held_out_images_are_counted(own, moras):
    with_splits(own, "test/class00/a.png")
    result = moras("search", "--dataset", own, *QUICK, "--epochs", 8, "--budget", 1, "--out", "s")
    assert "1 copies of validation or test images are kept out" in result.err
    assert read("s/finalists.json")[0]["name"] == "MORNet-own-1"


def test_own_data_never_takes_a_built_in_name():
    names = ["/a/cifar10", "/a/V1", "/a/my images.npz", "/a/=<b>"]
    assert list(map(dataset_label, names)) == ["own-cifar10", "own-V1", "my-images", "b"]
