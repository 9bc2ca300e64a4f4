import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from helpers import coloured_images, write_class_folders
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat

from moras import InputError
from moras.data import Dataset
from moras.data.extra import StoredRows, extra_images
from moras.data.memory import stored_as_file
from moras.inspection.summary import short_form

PIXELS, LABELS = coloured_images(30, 0, size=8)
NAMES = ["class00", "class01", "class02"]


def content(path, split="train", **options):
    dataset = Dataset(str(path), None, **options)
    return dataset.classes, dataset.part(split).fingerprint()


@pytest.fixture
def expected():
    write_class_folders(Path("plain"), PIXELS, LABELS)
    return content("plain")


def flat(text, name="labels.csv", folder="data"):
    Path(folder).mkdir(parents=True)
    for number, image in enumerate(PIXELS):
        Image.fromarray(image).save(f"{folder}/img{number}.png")
    Path("data", name).write_bytes(text.encode())
    return "data"


def table(header="file,label", row="img{n}.png,{name}", end="\n"):
    rows = (row.format(n=n, name=NAMES[label]) for n, label in enumerate(LABELS))
    return end.join([header, *rows, ""])


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(end="\r\n"),
        table(end="\r"),
        "\ufeff" + table(),
        table().replace(",", ";"),
        table().replace(",", "\t"),
        table(end="\n,\n\n"),
        table(header=""),
        "sep=;\n" + table().replace(",", ";"),
        "Our photos,\n\n" + table(),
        "sep=;\nPhotos, batch 3;\n" + table().replace(",", ";"),
        ",Our photos\n" + table(),
        "Our photos,2026-03-01\n" + table(),
        table(",label"),
        table(",label,", "img{n}.png,{name},dark"),
        table("file;label;remark", "img{n}.png;{name};dark, blurred, cut, small"),
        table(" File Name , LABEL ", "IMG{n}.PNG , {name} "),
        table("remarks,id,class,,", '"dark, blurred",img{n},{name},,'),
        table(",path,species", "{n},C:\\photos\\img{n}.png,{name}"),
        table().replace("img3.png,class00", "img3.png,Class00"),
    ],
)
def test_a_labels_file_gives_the_same_however_it_was_saved(text, expected):
    assert content(flat(text)) == content("data/labels.csv") == expected


def test_json_lines_and_images_in_a_folder_below(expected):
    text = table("", '{{"file_name": "images/img{n}.png", "label": "{name}"}}')
    assert content(flat(text, "metadata.jsonl", "data/images")) == expected


def test_a_split_column_is_followed_and_unlabelled_images_are_counted():
    text = table("file,label,split", "img{n}.png,{name},train").replace(
        "9.png,class00,train", "9.png,,"
    )
    dataset = Dataset(flat(text.replace("img3.png,class00,train", "img3.png,class00,Test")), None)
    assert (len(dataset.part("train")), len(dataset.test)) == (28, 1)
    assert "Leaving out 1 images" in " ".join(short_form(dataset))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table() + "gone.png,class00\n", "line 32 .* 'gone.png'"),
        (table() + "img0.png,class01\n", "img0.png a second label"),
        (table("file,colour,shape", "img{n}.png,{name},x"), "colour or --label-column shape"),
        (table("file,label,split", "img{n}.png,{name},fold1"), "the split 'fold1'"),
        ("a,b\n1,2\n", "no column .* names the images"),
        (table("file", "img{n}.png"), "no column that could hold the labels"),
    ],
)
def test_an_unclear_labels_file_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        content(flat(text))


def test_a_broken_json_line_is_named():
    with pytest.raises(InputError, match="line 2 is not one JSON object"):
        content(flat('{"file": "img0.png", "label": "a"}\n{"file": }', "labels.jsonl"))


def test_the_label_column_can_be_named(expected):
    text = table("file,colour,shape", "img{n}.png,x,{name}")
    assert content(flat(text), label_column="Shape") == expected


def test_predictions_beside_class_folders_are_not_taken_for_labels(expected):
    Path("plain/predictions.csv").write_text("file,class\nclass00/0.png,class01\n")
    assert content("plain") == expected


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("a/b/train", "a/b/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "test/images"),
    ],
)
def test_wrapper_and_doubled_folders_are_looked_through(train, test, expected):
    write_class_folders(Path("data", train), PIXELS, LABELS)
    write_class_folders(Path("data", test), *coloured_images(6, 1, size=8))
    assert content("data") == expected
    assert len(Dataset("data", None).test) == 6


@pytest.mark.parametrize("place", ["test", "test/test", "test/unknown"])
def test_an_unlabelled_test_folder_is_left_out(place, expected):
    write_class_folders(Path("data/train"), PIXELS, LABELS)
    Path("data", place).mkdir(parents=True)
    Image.fromarray(PIXELS[0] // 2).save(f"data/{place}/0.png")
    assert content("data") == expected
    assert Dataset("data", None).makes_test
    assert "have no labels" in " ".join(short_form(Dataset("data", None)))


def test_parquet_in_hugging_faces_layout(expected):
    def write(name, rows, labels):
        files = [io.BytesIO() for _ in PIXELS[rows]]
        for file, image in zip(files, PIXELS[rows], strict=True):
            Image.fromarray(image).save(file, "PNG")
        images = [{"bytes": file.getvalue(), "path": None} for file in files]
        about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": NAMES}}}})}
        stored = pyarrow.table({"image": images, "label": labels[rows]}, metadata=about)
        parquet.write_table(stored, f"set/data/{name}.parquet")

    Path("set/data").mkdir(parents=True)
    write("train-00000-of-00002", slice(20), LABELS)
    write("train-00001-of-00002", slice(20, None), LABELS)
    write("test-00000-of-00001", slice(3), LABELS * 0 - 1)
    assert content("set") == expected
    assert Dataset("set", None).makes_test


class Rows(torch.utils.data.Dataset):
    features = {"image": None, "label": type("ClassLabel", (), {"names": NAMES})}  # noqa: RUF012

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, row):
        return {"label": LABELS[row], "image": Image.fromarray(PIXELS[row])}


def test_arrays_as_keras_svhn_and_hugging_face_hold_them(expected):
    assert content(stored_as_file({"train": Rows(), "validation": Rows()})) == expected
    keras = ((PIXELS, np.eye(3)[LABELS]), (PIXELS[:3], LABELS[:3, None]))
    savemat("svhn.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": LABELS[:, None] + 1})
    assert content(stored_as_file(keras))[1] == content("svhn.mat")[1] == expected[1]
    flattened = (PIXELS[..., 0].reshape(30, 64).astype(float), LABELS.astype(str))
    assert content(stored_as_file(flattened)) == content(stored_as_file((PIXELS[..., 0], LABELS)))


def test_an_array_that_would_be_ignored_is_named():
    np.savez("data.npz", x=PIXELS, y=LABELS, x_holdout=PIXELS, y_holdout=LABELS)
    with pytest.raises(InputError, match=r"x_holdout .* would be ignored"):
        content("data.npz")


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_mnists_files_are_read_by_torchvision(name, folder):
    (raw := Path("data", folder, "raw")).mkdir(parents=True)
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            (raw / f"{split}-{kind}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
    dataset = Dataset(name, None)
    assert len(dataset.classes) == 10
    assert dataset.test.fingerprint() == content(stored_as_file((PIXELS[..., 0], LABELS)))[1]


def test_svhns_files_are_read_by_torchvision(monkeypatch):
    Path("data").mkdir()
    labels = np.where(LABELS, LABELS, 10)[:, None]
    savemat("data/test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": labels})
    monkeypatch.setattr(
        "torchvision.datasets.SVHN.split_list", {"test": ["", "test_32x32.mat", None]}
    )
    assert Dataset("svhn", None).test.fingerprint() == content(stored_as_file((PIXELS, LABELS)))[1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_extra_images_keep_their_labels_and_never_include_a_held_out_one(save, expected):
    dataset, (new, labels) = Dataset("plain", None), coloured_images(30, 5, size=8)
    save("extra.npz", image=np.concatenate([PIXELS, new]), label=np.concatenate([LABELS, labels]))
    extra = extra_images(Path("extra.npz").resolve(), dataset, 6)
    assert isinstance(extra.pixels, StoredRows) == (save is np.savez)
    drawn, split = extra(2000), dataset.split(None, 6)
    assert torch.equal(drawn.pixels.float().mean((2, 3)).argmax(1), drawn.labels)
    distinct = {image.tobytes() for image in drawn.pixels.numpy()}
    assert len(distinct) == 30 + len(split.train) == 48
    assert not distinct & {
        image.tobytes() for part in (split.val, dataset.test) for image in part.pixels
    }


def test_extra_images_of_another_class_are_refused(expected):
    np.savez("extra.npz", image=PIXELS, label=LABELS + 1)
    with pytest.raises(InputError, match="label 3, which is no class"):
        extra_images(Path("extra.npz").resolve(), Dataset("plain", None), 6)


def test_a_row_number_is_not_taken_for_a_files_name(expected):
    flat("")
    for number in range(30):
        Path(f"data/img{number}.png").rename(f"data/{number}.png")
    rows = (f"{29 - n},{n}.png,{NAMES[label]}" for n, label in enumerate(LABELS))
    Path("data/labels.csv").write_text("\n".join(["id,picture,label", *rows]))
    assert content("data") == expected


def test_a_split_column_holds_beside_class_folders(expected):
    rows = (
        f"{NAMES[y]}/{n}.png,{NAMES[y]},{'test' if n < 9 else 'train'}"
        for n, y in enumerate(LABELS)
    )
    Path("plain/labels.csv").write_text("\n".join(["file,label,split", *rows]))
    assert len(Dataset("plain", None).part("test")) == 9


def test_a_competitions_unlabelled_test_table_is_passed_over(expected):
    flat(table("id_code,site,diagnosis", "img{n},x,{name}"), "train.csv")
    Image.fromarray(PIXELS[0] // 2).save("data/new.png")
    Path("data/test.csv").write_text("id_code,site\nnew,x\n")
    assert content("data", label_column="diagnosis") == expected
