"""Images that belong together stay in one split, and no model is scored on what it has seen."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, coloured_images, read, write_class_folders
from PIL import Image

from moras.data import Dataset
from moras.data.decoding import Sizing
from moras.data.extra import extra_images
from moras.inspection.summary import short_form, used_parts

PIXELS, LABELS = coloured_images(120, 0, size=8)
SMOOTH = np.array([Image.fromarray(image).resize((24, 24)) for image in PIXELS])


def write(place, pixels=PIXELS):
    for n, image in enumerate(pixels):
        (file := Path("data", place(n))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)


def opened(**options):
    return Dataset(str(Path("data").resolve()), None, near_copies=True, **options)


def splits(dataset):
    """The numbers of each split's files."""
    parts = used_parts(dataset).items()
    return {s: sorted(int(Path(o.decode()).stem) for o in part.origins) for s, part in parts}


def assert_whole(dataset, group_of, count=120):
    numbers = splits(dataset)
    groups = [{group_of(n) for n in own} for own in numbers.values()]
    assert sum(map(len, groups)) == len(set.union(*groups))
    assert sum(map(len, numbers.values())) == count
    assert 0.1 * count <= len(numbers["test"]) <= 0.3 * count
    for part in used_parts(dataset).values():
        assert len(set(part.labels)) == len(dataset.classes)


def test_subfolders_are_groups():
    write(lambda n: f"{n % 3}/item{n % 24}/{n}.png")
    assert_whole(opened(), lambda n: n % 24)


def test_patients_stay_whole_across_classes_even_beside_a_coarser_id():
    write(lambda n: f"{n}.png")
    rows = (f"{n}.png,{n % 3},p{n // 5},{n % 2},{n // 8}" for n in range(120))
    Path("data/labels.csv").write_text("\n".join(["file,label,PatientID,camera_id,day", *rows]))
    assert_whole(opened(), lambda n: n // 5)
    assert "Not grouping by the column camera_id" in " ".join(short_form(opened()))
    assert_whole(opened(group_column="day"), lambda n: n // 8)


def test_mirrored_and_turned_copies_stay_together_at_any_working_size():
    copies = [*SMOOTH[:39], *SMOOTH[:39, :, ::-1], *np.rot90(SMOOTH[:39], axes=(1, 2))]
    write(lambda n: f"{n % 3}/{n}.png", copies)
    assert_whole(opened(), lambda n: n % 39, 117)
    small, large = (opened(sizing=Sizing(side, side)) for side in (8, 32))
    assert splits(small) == splits(large) == splits(opened())
    assert small.test.hex_hashes() == large.test.hex_hashes()
    assert small.test.fingerprint() != large.test.fingerprint()


def test_a_class_of_one_video_is_split_in_runs_with_a_warning():
    scene = Image.fromarray(PIXELS[0]).resize((400, 400), Image.BICUBIC)
    frames = [np.asarray(scene.resize((24, 24), box=(n, 0, n + 300, 300))) for n in range(100)]
    write(lambda n: f"{'video' if n < 100 else 'photos'}/{n}.png", [*frames, *SMOOTH[:50]])
    own = {s: [n for n in numbers if n < 100] for s, numbers in splits(opened()).items()}
    assert list(map(len, own.values())) == [60, 20, 20]
    assert own["test"][-1] - own["test"][0] == own["val"][-1] - own["val"][0] == 19
    assert "(video) have too few groups" in " ".join(short_form(opened()))


def test_given_splits_win_and_crossing_groups_are_counted():
    write(lambda n: f"{'test' if n >= 114 else 'train'}/{n % 3}/item{n % 24}/{n}.png")
    assert splits(opened())["test"] == list(range(114, 120))
    assert sum(map(len, splits(opened()).values())) == 120
    assert "6 groups cross your splits" in " ".join(short_form(opened()))


def test_the_first_version_splits_as_the_last_release_did():
    write(lambda n: f"{n % 3}/item{n % 24}/{n}.png", [*SMOOTH[:60], *SMOOTH[:60] + 1])
    dataset = opened(split_version=1, sizing=Sizing(16, 16))
    assert (
        dataset.split(None, 12).fingerprint() + dataset.test.fingerprint()
        == "bcb218236c19b058d276eb6342944264513189d2d4473720"
    )


def resaved(folder, rows):
    for n in rows:
        Path(folder, f"class0{n % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(SMOOTH[n, :, ::-1]).save(f"{folder}/class0{n % 3}/{n}.jpg", quality=95)


def test_near_copies_of_held_out_images_are_no_extra_data():
    write_class_folders(Path("data"), SMOOTH, LABELS)
    resaved("extra", range(120))
    dataset = opened()
    extra = extra_images(Path("extra").resolve(), dataset, 18)
    assert (extra.labels >= 0).sum() == len(dataset.split(None, 18).train) == 78


@pytest.fixture
def model(moras):
    write_class_folders(Path("data"), SMOOTH[:45], LABELS[:45])
    np.savez("extra.npz", x=SMOOTH[45:60], y=LABELS[45:60])
    words = ["--arch", "DARTS", *QUICK, "--epochs", 8, "--image-size", 8, "--no-checks"]
    said = moras("retrain", "--dataset", "data", "--extra-data", "extra.npz", *words, "--out", "m")
    assert said.err.startswith("Read 45 images in 3 classes from the folders' names")
    return "m"


def test_a_new_folder_is_scored_without_strays_and_copies_of_extra_images(moras, model):
    resaved("new", range(45, 120))
    rows = [line.split(",") for line in Path("m/split.csv").read_text().splitlines()]
    for split in ("train", "test"):
        file = next(row[1] for row in rows if row[0] == split)
        shutil.copy(f"data/{file}", f"new/{file}")
    moras("evaluate", model, "--dataset", "new", "--attacks", "fgsm", "--no-checks")
    assert read("m/evaluation.json")["images"] == 60 + 1


def test_a_given_group_column_comes_before_finer_subfolders():
    write(lambda n: f"{n % 3}/item{n % 27}/{n}.png")
    rows = (f"{n}.png,{n // 15}" for n in range(120))
    Path("data/days.csv").write_text("\n".join(["file,day", *rows]))
    assert_whole(opened(group_column="day"), lambda n: n // 15)
