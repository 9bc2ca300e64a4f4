import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import coloured_images, read, write_class_folders
from PIL import Image

from moras.data import Dataset
from moras.data.decoding import Files
from moras.errors import InputError

TRAIN, VAL = coloured_images(48, 0, size=64), coloured_images(9, 1, size=64)


def write_flat(folder, pixels):
    folder.mkdir(parents=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"val_{number}.JPEG")


@pytest.fixture
def tiny():
    root = Path("data/tiny-imagenet-200")
    for label in range(3):
        write_flat(root / f"train/n0{label}/images", TRAIN[0][TRAIN[1] == label])
        (root / f"train/n0{label}/n0{label}_boxes.txt").write_text("x")
    Image.new("L", (64, 64), 9).save(root / "train/n00/images/grey.JPEG")
    write_flat(root / "val/images", VAL[0])
    write_flat(root / "test/images", VAL[0][:1])
    lines = (f"val_{number}.JPEG\tn0{label}\t0\t0\t9\t9\n" for number, label in enumerate(VAL[1]))
    (root / "val/val_annotations.txt").write_text("".join(lines))
    return root


def brightest_channel(images):
    return np.asarray(images.pixels).mean((2, 3)).argmax(1)


def test_tiny_imagenet_takes_its_test_labels_from_the_annotations(tiny):
    dataset = Dataset("tiny-imagenet", None)
    assert dataset.classes == ["n00", "n01", "n02"]
    assert (len(dataset.available), dataset.test.pixels.shape) == (49, (9, 3, 64, 64))
    assert np.array_equal(brightest_channel(dataset.test), dataset.test.labels)
    (tiny / "val/val_annotations.txt").write_text("val_0.JPEG\tn00\n")
    with pytest.raises(InputError, match=r"no class for .*val_1"):
        len(Dataset("tiny-imagenet", None).test)


def test_both_imagenet_layouts_are_streamed_at_224_pixels():
    write_class_folders(Path("a/train"), *TRAIN)
    write_class_folders(Path("a/val"), VAL[0][:, :40], VAL[1])
    shutil.copytree("a/train", "b/ILSVRC/Data/CLS-LOC/train")
    write_flat(Path("b/ILSVRC/Data/CLS-LOC/val"), VAL[0])
    lines = (f"val_{number},class0{label} 1 2 3 4\n" for number, label in enumerate(VAL[1]))
    Path("b/LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(lines))
    for dataset in (Dataset("imagenet", Path(name)) for name in "ab"):
        assert isinstance(dataset.split(None, 6).train.pixels, Files)
        assert dataset.test.image_shape == (3, 224, 224)
        assert np.array_equal(brightest_channel(dataset.test), dataset.test.labels)


def test_streaming_changes_no_result(moras, tiny):
    words = ["retrain", "--dataset", "tiny-imagenet", "--arch", "DARTS", "--image-size", 8]
    words += ["--channels", 4, "--cells", 1, "--epochs", 4, "--attacks", "fgsm,transfer"]
    moras(*words, "--transfer-epochs", 1, "--stream", "--out", "a")
    moras(*words, "--transfer-epochs", 1, "--no-stream", "--out", "b")
    assert Path("a/last.safetensors").read_bytes() == Path("b/last.safetensors").read_bytes()
    moras("evaluate", "a", "--attacks", "fgsm,transfer", "--transfer-epochs", 1)
    assert read("a/evaluation.json") == read("b/evaluation.json")


def test_files_are_decoded_once_until_one_changes(tiny, monkeypatch):
    monkeypatch.setattr("moras.data.cache.MIN_FILES", 1)
    before = Dataset("tiny-imagenet", None).available.fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr("moras.data.decoding.opened")
        assert Dataset("tiny-imagenet", None).available.fingerprint() == before
    path = tiny / "train/n00/images/grey.JPEG"
    status = path.stat()
    Image.new("L", (64, 64), 10).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Dataset("tiny-imagenet", None).available.fingerprint() != before
    assert len(list(Path(os.environ["XDG_CACHE_HOME"]).glob("moras/*/*"))) == 2
