"""Which table and column give the labels and the splits, and what is said of the others."""

import io
import json
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest
from helpers import coloured_images, write_class_folders
from PIL import Image
from pyarrow import parquet

import moras
from moras import InputError
from moras.data import Dataset
from moras.data.memory import stored_as_file
from moras.inspection.summary import short_form
from moras.settings import parsing

PIXELS, LABELS = coloured_images(30, 0, size=8)
NAMES = ["abc"[label] for label in LABELS]
HELD = ["train"] * 21 + ["test"] * 9


def images(place=lambda n: "images"):
    for n, image in enumerate(PIXELS):
        Path("data", place(n)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"data/{place(n)}/{n}.png")


def table(header, row, name="labels.csv", rows=range(30)):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    Path("data", name).write_text("\n".join([header, *map(row, rows)]), "utf-8")


def opened(path="data", **options):
    return Dataset(parsing.dataset(path), None, **options)


def found(path="data", **options):
    """The class and the split of each image, in the order of PIXELS."""
    dataset, own = opened(path, **options), {}
    for split in dataset.images.rows:
        part = dataset.part(split)
        for image, label in zip(part.pixels, part.labels, strict=True):
            own[image[0].tobytes()] = (dataset.classes[label], split)
    rows = [own.get(image[..., 0].tobytes(), (None, None)) for image in PIXELS]
    return tuple(map(list, zip(*rows, strict=True)))


def said(**options):
    return " ".join(short_form(opened(**options)))


def png(n):
    Image.fromarray(PIXELS[n]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("choice,id,image", lambda n: f"{NAMES[n]},{29 - n},/data/upload/1/0a1b2c3d-{n}.png"),
        ("file,x,y,tissue", lambda n: f"{n}.png,{n % 5},{n // 15},{NAMES[n]}"),
        ("file\tsite\tlabel", lambda n: f"r{n}\t{n}.png\t{'pq'[n % 2]}\t{NAMES[n]}"),
        (",id,label", lambda n: f"{29 - n},{n:03},{NAMES[n]}"),
        ("image,mask,label", lambda n: f"{n}.png,{29 - n}.png,{NAMES[n]}"),
    ],
)
def test_values_and_names_together_tell_the_columns(header, row):
    images()
    table(header, row)
    assert found()[0] == NAMES


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("file,label", lambda n: f"{n}.png,{('a, red', 'b', 'c')[n % 3]}", "line 2 .* more cells"),
        ("file,label", lambda n: f"{n}.png,{'a|b' if n == 4 else NAMES[n]}", "6 .* several labels"),
        ("file,label", lambda n: f"{n}.png,\"['a', 'b']\"", "several labels"),
        ("file,a,b,c", lambda n: f"{n}.png,{n % 2},{n // 20},1", "several labels"),
        ("file,label,set", lambda n: f"{n}.png,a,{'train' if n else 'new'}", "the split 'new'"),
        ("left,right,label", lambda n: f"{n}.png,{29 - n}.png,a", "left or --image-column right"),
        ("file,label,is_valid", lambda n: f"{n}.png,a,{n > 1}", "is_valid or --split-column none"),
        ("file,label,a,b", lambda n: f"{n}.png,x,{HELD[n]},{HELD[-n]}", "a or --split-column b"),
    ],
)
def test_a_table_without_one_reading_is_refused(header, row, cause):
    images()
    table(header, row)
    with pytest.raises(InputError, match=cause):
        found()


def test_given_columns_are_followed_and_absent_ones_refused():
    images()
    table("l,r,label,c,p,q", lambda n: f"{29 - n}.png,{n}.png,x,{NAMES[n]},{HELD[-n]},{HELD[n]}")
    flags = {"image_column": "r", "label_column": "c", "split_column": "q"}
    assert found(**flags) == (NAMES, HELD)
    assert "Not using the column(s) l, label, p of labels.csv" in said(**flags)
    for name in ("label", "split", "group"):
        with pytest.raises(InputError, match=f"--{name}-column nope; choose from l, r"):
            found(**flags | {f"{name}_column": "nope"})


@pytest.mark.parametrize("gap", ["NA", "#N/A", "nan", "", "None"])
def test_a_missing_label_is_no_class(gap):
    images()
    table("file,label", lambda n: f"{n}.png,{LABELS[n] if n else gap}")
    assert found()[0] == [None, *map(str, LABELS[1:])]
    assert "Leaving out 1 images" in said()


@pytest.mark.parametrize("names", [["a", "b", "None"], ["-1", "0", "1"], ["AS", "EU", "NA"]])
def test_what_only_looks_missing_is_a_class_in_every_source(names):
    labels = [names[label] for label in LABELS]
    images()
    table("file,label", lambda n: f"{n}.png,{labels[n]}")
    parquet.write_table(pyarrow.table({"image": [*map(png, range(30))], "y": labels}), "a.parquet")
    np.savez("a.npz", x=PIXELS, y=labels)
    assert found()[0] == found("a.parquet")[0] == found("a.npz")[0] == labels


def test_utf_8_is_never_taken_for_another_encoding():
    images()
    names = ["red fox", "Öl", "冯闭绷铲"]
    line = '{{"file_name": "{}.png", "label": "{}"}}'
    table("", lambda n: line.format(n, names[n % 3]), "labels.jsonl")
    assert opened().classes == names


def test_shards_are_no_classes():
    images(lambda n: f"SKIN_images_part_{n % 2}")
    table("image_id,dx,age", lambda n: f"{n},{NAMES[n]},{20 + n % 7}", "SKIN_metadata.csv")
    with pytest.raises(InputError, match="--label-column dx or --label-column age"):
        found()
    assert found(label_column="dx")[0] == NAMES


def test_a_labels_file_wins_over_folders_but_moras_own_output_never_does():
    images(lambda n: f"{'pq'[n % 2]}/{NAMES[n]}")
    table("file,class,confidence", lambda n: f"{n}.png,{NAMES[n]},0.9")
    assert opened().classes == ["p", "q"]
    assert "labels.csv: it is moras's own output" in said()
    table("file,class", lambda n: f"{n}.png,{NAMES[n]}")
    assert found()[0] == NAMES
    assert opened(labels=("none",)).classes == ["p", "q"]


@pytest.mark.parametrize("line", ["{name}/{n}", "{name}/{n}.png {number}"])
def test_lists_give_the_splits_of_class_folders(line):
    images(lambda n: f"images/{NAMES[n]}")
    for name, rows in (("trainlist01", range(21)), ("testlist01", range(21, 30))):
        table("", lambda n: line.format(name=NAMES[n], n=n, number=n % 3), f"meta/{name}.txt", rows)
    Path("data/boxes.xlsx").write_text("x")
    assert found() == (NAMES, HELD)
    assert "Not using boxes.xlsx" in said()


def test_an_unclear_split_beside_class_folders_is_refused_whatever_its_table_is_called():
    images(lambda n: NAMES[n])
    table("file,fold", lambda n: f"{n}.png,{n % 5}", "info.csv")
    with pytest.raises(InputError, match=r"line 2 of .*info.csv has the split '0'"):
        found(split_column="fold")


def test_the_name_of_the_only_table_may_mention_a_test():
    images()
    table("file,label", lambda n: f"{n}.png,{NAMES[n]}", "pap-test-2020.csv")
    pandas.DataFrame({"image": [], "label": []}).to_parquet("data/empty.parquet")
    assert found() == (NAMES, ["train"] * 30)


def test_split_folders_hold_below_other_folders():
    images(lambda n: f"images/{HELD[n]}")
    table("file,label", lambda n: f"{n}.png,{NAMES[n]}")
    assert found() == (NAMES, HELD)


def test_pixels_may_be_in_the_table():
    header = ",".join(f"pixel{n}" for n in range(192))
    table(f"{header},label", lambda n: f"{','.join(map(str, PIXELS[n].ravel()))},{NAMES[n]}")
    assert found()[0] == NAMES
    usage = {"train": "Training", "test": "PrivateTest"}
    grey = [" ".join(map(str, image[..., 0].ravel())) for image in PIXELS]
    table("emotion,pixels,Usage", lambda n: f"{NAMES[n]},{grey[n]},{usage[HELD[n]]}")
    assert found() == (NAMES, HELD)


def test_each_parquet_file_has_its_own_order_of_classes_and_may_be_a_link():
    Path("data").mkdir()
    for split, order, rows in (("train", "abc", range(21)), ("test", "cab", range(21, 30))):
        about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": [*order]}}}})}
        cells = {"image": [*map(png, rows)], "label": [order.index(NAMES[n]) for n in rows]}
        parquet.write_table(pyarrow.table(cells, metadata=about), f"blob-{split}")
        Path(f"data/{split}-00000-of-00001.parquet").symlink_to(f"../blob-{split}")
    assert found() == (NAMES, HELD)
    assert found("data/train-00000-of-00001.parquet")[0][:21] == NAMES[:21]


def test_frames_datasets_and_arrays_bring_their_other_columns():
    images()
    others = {"label": NAMES, "set": HELD, "patient_id": np.arange(30) // 3}
    frame = pandas.DataFrame({"path": [f"data/images/{n}.png" for n in range(30)], **others})
    rows = frame.drop(columns="path").assign(image=list(PIXELS)).to_dict("records")
    np.savez("a.npz", images=PIXELS, **others)
    assert found(stored_as_file((frame["path"], NAMES)))[0] == NAMES
    for path in (stored_as_file(frame), stored_as_file(rows), "a.npz"):
        assert found(path) == (NAMES, HELD)
        assert opened(path).groups.sources == ["the column patient_id"]


def test_further_pages_are_named():
    write_class_folders(Path("data"), PIXELS, LABELS)
    first, *others = map(Image.fromarray, PIXELS[:3] // 2)
    first.save("data/class00/stack.tif", save_all=True, append_images=others)
    assert "first page of 1 files, such as " in said()


def test_inspect_counts_and_shows_samples_and_copies(monkeypatch, capsys):
    images(lambda n: ["<b>", "b", "c"][n % 3])
    Image.fromarray(PIXELS[0, :, ::-1]).save("data/<b>/mirrored.png")
    monkeypatch.chdir("data")
    for _ in range(2):  # its own folder does not become a class
        result = moras.inspect(".")
    assert result.counts["b"] == {"train": 6, "val": 2, "test": 2}
    assert "1 pairs of near copies" in capsys.readouterr().out
    page = result.page.read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;/mirrored.png" in page
    assert page.count("<img") == 4


def numbers(n, count):
    return ",".join(map(str, PIXELS[n].ravel()[:count] // 2))


def headings(word, count):
    return ",".join(f"{word}{n}" for n in range(count))


def test_numbers_beside_a_column_of_files_are_no_pixels():
    images()
    table(f"id,species,{headings('margin', 64)}", lambda n: f"{n},{NAMES[n]},{numbers(n, 64)}")
    assert found(label_column="species")[0] == NAMES


def test_tables_of_pixels_never_add_the_same_images_again():
    for count in (16, 64):
        header = f"{headings('pixel', count)},label"
        table(header, lambda n, count=count: f"{numbers(n, count)},{n % 2}", f"small{count}.csv")
    with pytest.raises(InputError, match=r"--labels \S*small16.csv or --labels \S*small64.csv"):
        found()
    assert len(opened(labels=("small64.csv",)).part("train")) == 30
    images()
    table("image_id,dx", lambda n: f"{n},{NAMES[n]}", "SKIN_metadata.csv")
    assert found()[0] == NAMES
    assert len(opened().part("train")) == 30
    assert "Not using small16.csv, small64.csv" in said()


@pytest.mark.parametrize(
    ("name", "header", "row", "count"),
    [
        ("labels.csv", "ClassId,Name", lambda n: f"c{n},{'abc'[n]}", 3),
        ("labels.csv", "id,label", lambda n: f"{n},{'cba'[n]}", 3),
        ("train.csv", "epoch,correct", lambda n: f"{n},{n % 4}", 10),
        ("val_log.csv", "step,correct", lambda n: f"{n},{n % 4}", 10),
        ("test_errors.csv", "file,label,predicted", lambda n: f"{n}.png,{NAMES[n]},a", 5),
        ("list_eval_partition.csv", "file,fold", lambda n: f"{n}.png,{n % 5}", 30),
    ],
)
def test_strays_change_nothing_about_class_folders(name, header, row, count):
    images(lambda n: NAMES[n])
    table(header, row, name, range(count))
    assert found() == (NAMES, ["train"] * 30)
    assert name in said()


@pytest.mark.parametrize(
    ("name", "header"), [("lab_results.csv", "file,label"), ("out.csv", "file,predicted")]
)
def test_an_only_table_that_looks_like_predictions_is_refused_with_its_flag(name, header):
    images()
    table(header, lambda n: f"{n}.png,{NAMES[n]}", name)
    with pytest.raises(InputError, match=rf"give --labels \S*{name}"):
        found()
    assert found(labels=(name,))[0] == found(split_version=1)[0] == NAMES


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Filename,Label,ClassName", lambda n: f"{n}.png,{2 - LABELS[n]},{NAMES[n]}"),
        ("Roi.X1,Roi.Y1,ClassId,Path", lambda n: f"{n % 2},{n % 5},{NAMES[n]},{n}.png"),
        ("file,class,confidence", lambda n: f"{n}.png,{NAMES[n]},high"),
        ("image,label", lambda n: f"{n}.png,{NAMES[n]}"),
    ],
)
def test_a_table_with_one_reading_needs_no_flag(header, row):
    images()
    Image.fromarray(PIXELS[0] // 2).save("data/images/image.png")
    table(header, row)
    assert found()[0] == NAMES


def test_no_other_column_stands_in_for_empty_labels():
    images()
    table("file,label,day", lambda n: f"{n}.png,,{n % 4}")
    with pytest.raises(InputError, match="could hold the labels"):
        found()


def test_roboflows_unlabeled_is_no_class():
    images()
    marks = [",".join(str(int(name == own)) for own in "abc") for name in NAMES]
    table("filename,Unlabeled,a,b,c", lambda n: f"{n}.png,{f'0,{marks[n]}' if n else '1,0,0,0'}")
    assert found()[0] == [None, *NAMES[1:]]


@pytest.mark.parametrize(("name", "marks"), [("held_out", ("False", "True")), ("test", ("", "x"))])
def test_other_marks_of_test_images(name, marks):
    images()
    table(f"file,label,{name}", lambda n: f"{n}.png,{NAMES[n]},{marks[n >= 21]}")
    assert found() == (NAMES, HELD)


def test_a_finding_that_mentions_a_test_is_not_taken_for_a_split():
    images()
    table("file,label,pcr_test", lambda n: f"{n}.png,{NAMES[n]},{n >= 21}")
    with pytest.raises(InputError, match="--split-column pcr_test or --split-column none"):
        found()
    assert found(split_column="pcr_test")[1] == HELD
    assert found(split_column="none")[1] == ["train"] * 30


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("list.txt", "", "{n}.png {split}"),
        ("list.txt", "", "{n}.png {name} {split}"),
        ("list.txt", "", "{split} {name}/{n}.png"),
        ("parts.csv", "nr,set,score", "{n},{split},0.{n}1"),
    ],
)
def test_a_list_may_name_each_images_split(name, header, line):
    images(lambda n: NAMES[n])
    table(header, lambda n: line.format(n=n, name=NAMES[n], split=HELD[n]), name)
    assert found() == (NAMES, HELD)


def test_a_tables_folder_gives_the_split_of_images_elsewhere():
    images()
    for split, rows in (("train", range(21)), ("test", range(21, 30))):
        table("file,label", lambda n: f"{n}.png,{NAMES[n]}", f"{split}/labels.csv", rows)
    assert found() == (NAMES, HELD)


def test_a_rows_split_and_label_tell_namesakes_apart():
    images(lambda n: f"{HELD[n]}/{NAMES[n]}")
    for file in list(Path("data").rglob("*.png")):
        file.rename(file.with_name(f"i{int(file.stem) % 21 // 3}.png"))
    table("file,label,split", lambda n: f"i{n % 21 // 3}.png,{NAMES[n]},{HELD[n]}", "info.csv")
    assert found() == (NAMES, HELD)
    table("file,split", lambda n: f"i{n % 21 // 3}.png,{HELD[n]}", "info.csv")
    with pytest.raises(InputError, match="could be"):
        found()


def test_absent_test_images_are_not_replaced_by_their_namesakes():
    images(lambda n: f"train/{NAMES[n]}")
    table("", lambda n: f"test/{NAMES[n]}/{n}.png", "test.txt", range(9))
    assert found() == (NAMES, ["train"] * 30)


def test_a_placeholder_for_the_test_labels_is_pointed_out():
    images()
    table("file,label,split", lambda n: f"{n}.png,{NAMES[n] if n < 21 else 'a'},{HELD[n]}")
    assert "Warning: all test images have the label a." in said()


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("test.csv", "file", lambda n: f"{n}.png"),
        ("metadata.csv", "file,split", lambda n: f"{n}.png,test"),
        ("labels.csv", "file,colour", lambda n: f"{n}.png,{'pq'[n % 2]}"),
    ],
)
def test_stored_folders_keep_ignoring_a_table_without_a_label_column(name, header, row):
    images(lambda n: NAMES[n])
    table(header, row, name, range(21, 30))
    assert found(split_version=1) == (NAMES, ["train"] * 30)


def test_stored_folders_take_no_split_from_a_folder_that_only_resembles_one():
    images(lambda n: "train" if n < 21 else "test1")
    table("file,label", lambda n: f"{n}.png,{NAMES[n]}")
    assert found()[1] == HELD
    assert found(split_version=1)[1] == ["train"] * 30


def test_inspect_says_what_it_read_even_if_no_split_can_be_made(capsys):
    images(lambda n: "a")
    with pytest.raises(InputError, match="single class"):
        moras.inspect("data")
    assert "Read 30 images" in capsys.readouterr().out
