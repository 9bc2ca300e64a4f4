"""inspect."""

import shlex
from pathlib import Path

from moras.commands.report import TEMPLATES
from moras.data.decoding import Sizing
from moras.data.folders import INSPECTION_FILE
from moras.errors import InputError
from moras.inspection.page import inspection_content
from moras.inspection.summary import counts, details, short_form
from moras.output import terminal
from moras.output.formats import cells_of
from moras.results import Inspection
from moras.settings.declarations import Shared
from moras.settings.sources import Values, checked
from moras.storage.files import write_bytes
from moras.storage.folder import RUNS, check_writable
from moras.training.context import open_dataset

SHOWN_SIDE = 64


def inspect_data(given: Values, out: Path | None) -> Inspection:
    given = checked(Shared, given).model_dump(include=set(given))
    if not (dataset := open_dataset(given)).own:
        name = dataset.name
        raise InputError(f"{name} is a built-in data set; for a folder of that name, give ./{name}")
    check_writable(folder := out or RUNS / f"inspection-{dataset.name}")
    if not given.get("image_size") and dataset.is_of_photos:
        dataset = dataset.reading(sizing=Sizing(SHOWN_SIDE, SHOWN_SIDE))
    for line in (first := short_form(dataset)):  # it may explain why no splits can be made
        terminal.say(line)
    found, further = counts(dataset), details(dataset)
    words = ["moras", "inspect", given["dataset"]]
    for name, value in given.items():
        if name == "labels":
            words += [word for file in value for word in ("--labels", file)]
        elif isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        elif name != "dataset":
            words += terminal.flags({name: ",".join(value) if name == "classes" else value})
    page = TEMPLATES.get_template("page.html").render(
        name=folder.resolve().name,
        unfinished=False,
        content=(content := inspection_content(dataset)),
        command=shlex.join(words),
        settings="{}",
        environments=[],
        cells_of=cells_of,
    )
    write_bytes(folder / INSPECTION_FILE, page.encode(errors="backslashreplace"))
    for line in further:
        terminal.say(line)
    terminal.print_rows(content.sections[0].rows)
    terminal.say(f"Page: {folder / INSPECTION_FILE}")
    return Inspection(folder / INSPECTION_FILE, dataset.classes, found, first + further)
