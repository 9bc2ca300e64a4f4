"""Values as people type them in a flag or a config file."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fpbetter.threat import MAX_EPSILON

DATASETS = (
    "cifar10",
    "cifar100",
    "digits",
    "mnist",
    "fashion-mnist",
    "svhn",
    "tiny-imagenet",
    "imagenet",
)
DATA_SUFFIXES = r"\.(npz|mat|parquet|csv|tsv|jsonl|txt)$"
MIN_SIDE, MAX_SIDE = 4, 512
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def dataset(value: Any) -> str:
    """A built-in data set's name, or else a whole path."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"give a folder, a file, or one of {', '.join(DATASETS)}")
    return str(value) if value in DATASETS else _whole_path(value)


def _whole_path(value: Any) -> str:
    """A link to a file keeps its name if that tells its kind, as in the Hugging Face cache."""
    path = Path(value).expanduser()
    is_renamed = path.is_file() and path.resolve().suffix != path.suffix
    return str(path.parent.resolve() / path.name if is_renamed else path.resolve())


def label_files(value: Any) -> tuple[str, ...]:
    """A name that is no file here stays as it is, to be looked for in the data's folder."""
    names = value if isinstance(value, list | tuple) else [value]
    if "none" in names and len(names) > 1:
        raise ValueError("give either files or none")
    is_here = {
        name: name != "none" and Path(name).expanduser().exists() for name in map(str, names)
    }
    return tuple(_whole_path(name) if is_here[name] else name for name in is_here)


def dataset_label(name: str) -> str:
    """For folders' and finalists' names. A user's own data never takes a built-in one's."""
    if name in DATASETS:
        return name
    label = (
        re.sub(r"[\W_]+", "-", re.sub(DATA_SUFFIXES, "", Path(name).name)).strip("-")[:40]
        or "images"
    )
    is_taken = re.match(rf"({'|'.join(DATASETS)}|table|[vf][12])(-|$)", label.lower())
    return f"own-{label}" if is_taken else label


def epsilon(value: Any) -> float:
    top, slash, bottom = str(value).partition("/")
    try:
        number = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("give a number, or a fraction such as 8/255") from None
    if not 0 <= number < MAX_EPSILON["l2"]:
        raise ValueError("must be at least 0, and below 1 or under l2 below 1,000, such as 8/255")
    return number


def norm(value: Any) -> str:
    text = re.sub(r"[-_ ]", "", str(value).lower())
    return {"inf": "linf", "linfinity": "linf", "l∞": "linf", "2": "l2"}.get(text, text)


def duration(value: Any) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) *([smhd]?)", str(value).strip())
    if not match:
        raise ValueError("give seconds, or a time such as 90m or 12h")
    return float(match[1]) * SECONDS[match[2]]


def milliseconds(value: Any) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d\d?)?) *(ms|us|s|)", str(value).strip().lower())
    if not match:
        raise ValueError("give milliseconds, such as 0.5 or 2ms")
    return float(match[1]) * {"us": 1e-3, "s": 1e3}.get(match[2], 1)


def lower_case(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    names = (name.strip() for item in items for name in str(item).split(","))
    # A plug-in, as module:function, keeps its spelling.
    return tuple(dict.fromkeys(name if ":" in name else name.lower() for name in names if name))


def listed(value: Any) -> tuple[str, ...]:
    """Commas part names and folders, but not the genes of one genome."""
    items = map(architecture, value if isinstance(value, list | tuple) else [value])
    parts = ([text] if re.fullmatch(r"[\d\s,\[\]]+", text) else text.split(",") for text in items)
    return tuple(name.strip() for part in parts for name in part if name.strip())


def one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def tuned(value: Any) -> tuple[str, ...]:
    names = ["mu", *(name.replace("-", "_") for name in lower_case(value))]
    if set(names) - {"mu", "p_min", "step_size", "learning_rate"}:
        raise ValueError("choose from mu, p-min, step-size and learning-rate")
    return tuple(dict.fromkeys(names))


def amount(value: Any) -> int:
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d\d?)?) *([kmg]?)", str(value).lower())
    if not match:
        raise ValueError("give a number, such as 50000, 50k or 1.5M")
    return round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}[match[2]])


def architecture(value: Any) -> str:
    is_genes = isinstance(value, Iterable) and not isinstance(value, str)
    return ",".join(map(str, value)) if is_genes else str(value)


def model(value: Any) -> str | None:
    """A name as it is, and a folder as a whole path."""
    if value is None or re.match(r"[\w.]{2,}:", str(value)):
        return value and str(value)
    return str(Path(value).expanduser().resolve())


def image_size(value: Any) -> int | str:
    """One side, or HEIGHTxWIDTH."""
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(\d+)(?: *[x,\u00d7] *(\d+))?", text.strip().lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ValueError(f"give a side, or HEIGHTxWIDTH such as 48x96, of {MIN_SIDE} to {MAX_SIDE}")
    return height if height == width else f"{height}x{width}"


def sides(size: int | str) -> tuple[int, int]:
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def class_names(value: Any) -> tuple[str, ...]:
    """Several names stay as they are. One text is a file of names, or names between commas."""
    is_one = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
    names = [str(value)] if is_one else list(map(str, value))
    if len(names) == 1 and os.path.isfile(names[0]):  # noqa: PTH113  (a long text is no error)
        names = Path(names[0]).read_text(encoding="utf-8-sig").splitlines()
    elif len(names) == 1:
        names = names[0].split(",")
    names = [unicodedata.normalize("NFC", name.strip()) for name in names if name.strip()]
    if not names or len(set(names)) < len(names):
        raise ValueError("give each class once")
    return tuple(names)
