"""Folders of formats 1 and 2 as today's code reads them. Their files are not changed by reading."""

from contextlib import suppress
from json import loads
from pathlib import Path

from moras.settings.decision import Values

# What moras did before it had these settings.
EARLIER: Values = {
    **dict.fromkeys(("classes", "label_column", "steps", "shift", "project", "time_budget")),
    **dict.fromkeys(("max_parameters", "max_flops", "max_latency", "max_channels")),
    **dict.fromkeys(("teacher", "extra_data", "audit_images")),
    **dict.fromkeys(("near_copies", "equal_cost", "recover", "fit_head", "grey"), False),
    **dict.fromkeys(("clean_share", "clean_weight", "turn", "jitter", "validations"), 0),
    **dict.fromkeys(("labels", "image_column", "split_column", "group_column")),
    "split_version": 1,
    "bit_depth": 16,
    "hidden_units": 0,
    "norm": "linf",
    "momentum": 0.9,
    "zoom": 1.0,
}
EARLIER_IN_A_SEARCH = {"rungs": 1, "with_default": False}
TIMED = {"channels", "steps", "epochs", "validations", "crop", "shift", "noise", "max_channels"}
TIMED_IN_A_SEARCH = {"budget", "rungs", "population", "lag", "steps", "epochs"}
DEFAULT_GENES = {"gpu": "0,1,1,1,1,1,1,1,0,0,2,0,2", "cpu": "0,1,0,1,0,1,0,1,0,0,0,0,2"}
# A run stored these for its finalists, and left them out for a pretrained baseline.
OF_FINE_TUNING = {"fit_head", "optimizer", "learning_rate", "momentum", "label_smoothing", "epochs"}
OF_FINE_TUNING |= {"schedule", "batch_size", "noise", "jitter", "clean_share", "ramp"}


def settings(stored: Values) -> Values:
    """With the value that each later setting had then. The caller picks those of its kind."""
    values = EARLIER | (EARLIER_IN_A_SEARCH if "strategy" in stored else {}) | stored
    if "retrain" in stored:
        left_open = {"time_budget", "audit_images", "max_channels"}
        left_open |= TIMED if values["time_budget"] else set()
        own = {n: v for n, v in EARLIER.items() if n not in left_open} | stored["retrain"]
        is_tuned = any(name.startswith("timm:") for name in stored.get("baselines", ()))
        values["retrain"] = {n: v for n, v in own.items() if not (is_tuned and n in OF_FINE_TUNING)}
        values = {"use_all_images": False, "ordinary": False} | values
    return values


def config(stored: Values) -> Values:
    """A config file in JSON. An earlier settings.json gave every setting, and had no `chosen`."""
    if "chosen" in stored or not stored.keys() >= {"ray", "replays", "transfer_source"}:
        return stored
    of_a_model = [*TIMED, "learning_rate", "test_images", "autoattack_images"]
    chosen = [*TIMED_IN_A_SEARCH, *(f"retrain.{name}" for name in of_a_model)]
    return settings(stored) | {"chosen": chosen if "strategy" in stored else of_a_model}


def record(stored: Values, folder: Path) -> Values:
    """The content of run.json. Its `base` had the values that the user's were laid over."""
    if "base" not in stored:
        return stored
    base, values = stored["base"], stored["settings"]
    kept = {name: value for name, value in stored.items() if name != "base"}
    kept |= {"overridden": {}, "reasons": {}, "network": None, "facts": {}}
    if stored["kind"] == "comparison":  # which stores only what was given
        return kept
    overridden = {n: base[n] for n in base if n in values and base[n] != values[n]}
    unasked = {n for n in ("autoattack_images", "audit_images") if values.get(n) is None}
    if values.get("arch") == DEFAULT_GENES["gpu" if "gpu" in stored["presets"] else "cpu"]:
        unasked |= {"arch", "space"}
    if stored["kind"] == "model" and values.get("time_budget"):  # later seeds took the first's
        unasked |= TIMED if folder.parent.name == "models" else set()
    overridden = {name: value for name, value in overridden.items() if name not in unasked}
    reasons = {name: ["default", "the default of an earlier release"] for name in base}
    reasons |= {name: ["you", "you gave it"] for name in overridden}
    kept |= {"settings": settings(values), "overridden": overridden, "reasons": reasons}
    return kept | ({"models": _models_of(folder)} if "retrain" in values else {})


def _models_of(run: Path) -> dict[str, str]:
    """A run's models were named after settings that it no longer spells out."""
    models = {}
    with suppress(OSError, ValueError, KeyError):  # it was stopped before it had any
        for entry in reversed(loads((run / "models.json").read_bytes())):
            with suppress(OSError):
                own = loads((run / entry["folder"] / "settings.json").read_bytes())
                models[f"{entry['role']} {own['arch']}"] = entry["folder"]
    return models
