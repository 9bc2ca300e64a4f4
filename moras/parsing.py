"""Values as people type them in a flag or a config file."""

import re
from typing import Any

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def epsilon(value: Any) -> float:
    top, slash, bottom = str(value).partition("/")
    try:
        number = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("give a number, or a fraction such as 8/255") from None
    if 1 <= number < 255:
        raise ValueError(f"pixels lie in 0..1; did you mean {number:g}/255?")
    if not 0 <= number < 1:
        raise ValueError("must be at least 0 and below 1, such as 8/255")
    return number


def duration(value: Any) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) *([smhd]?)", str(value).strip())
    if not match:
        raise ValueError("give seconds, or a time such as 90m or 12h")
    return float(match[1]) * SECONDS[match[2]]


def lower_case(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    names = (name.strip().lower() for item in items for name in str(item).split(","))
    return tuple(dict.fromkeys(name for name in names if name))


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
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
