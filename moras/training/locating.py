"""Which folder a command means when it is given no --out.

A new folder is named after what was given. A stored one is found by its stored settings, so that
neither a changed preset nor a default that is spelled out makes finished work start again.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from moras.errors import InputError
from moras.settings.parsing import DATASETS
from moras.settings.sources import Request, Values, as_json
from moras.storage.files import short_hash
from moras.storage.folder import RUNS, SETTINGS_OF, Kind, RunFolder, binding, differences, is_path
from moras.training.checks import code_fingerprint
from moras.training.planning import Context


def locate(
    kind: Kind, request: Request, context: Context, out: Path | None, also: Sequence[str] = ()
) -> RunFolder:
    """`also` names settings that usually may change, but here tell folders apart."""
    if out:
        return RunFolder(out, kind)
    given = binding(kind, request.given) | {name: request.given.get(name) for name in also}
    label = "table" if given.get("table") else context.dataset.name
    if given.get("dataset") in DATASETS:
        del given["dataset"]
    # Within another command's folder, data is known by its content, since it may move.
    if context.parent != RUNS and label != "table":
        label = "own" if context.dataset.own else label
        given |= {"dataset": context.dataset.available.fingerprint(), "data_dir": None}
    if code := code_fingerprint(kind, request.given):  # so that edited code gets a new folder
        given["code"] = code
    suffix = f"-{short_hash([request.presets, given])}" if given or request.presets else ""
    path = context.parent / f"{kind}-{label}{suffix}"
    found = None if path.exists() else find_stored(kind, request, context, also=also)
    return RunFolder(found or path, kind)


def find_stored(
    kind: Kind, request: Request, context: Context, also: Sequence[str] = (), ignoring: str = ""
) -> Path | None:
    """A folder whose settings are what `request` meant under the presets of that folder's day."""
    presets, code = list(context.presets(request)), code_fingerprint(kind, request.given)
    given = request.given | {"presets": presets}
    if kind != "comparison":
        given = as_json(SETTINGS_OF[kind], request.given)
    for path, record in _records(kind, context):
        meant = record["base"] | given
        if record["presets"] != presets or any(record["settings"][n] != meant[n] for n in also):
            continue
        # Sizes that a time budget chose are in the base, as if a preset had given them.
        is_fitted = meant.get("time_budget") and context.parent == RUNS
        if record.get("code") not in (None, code) or is_fitted:
            continue
        found = {n: v for n, v in differences(kind, record, meant).items() if n != ignoring}
        if not found:
            return path
        if context.parent != RUNS and all(is_path(*each) for each in found.items()):
            with suppress(InputError):
                dataset = context.as_in(meant).dataset
                split = dataset.split(meant["train_images"], meant["val_images"])
                if split.fingerprint() == record["data"]:
                    return path
    return None


def _records(kind: Kind, context: Context) -> list[tuple[Path, Values]]:
    if (key := context.parent / kind) not in context.stored:
        records = context.stored[key] = []
        for path in sorted(context.parent.glob(f"{kind}-*/")):
            with suppress(InputError):  # a damaged folder is no reason to refuse another
                records += [(path, record)] if (record := RunFolder(path, kind).record()) else []
    return context.stored[key]
