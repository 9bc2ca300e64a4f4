"""A comparison's report."""

from pathlib import Path
from typing import Any

from moras.output.parts import Content, Opening, Picture, Section
from moras.retraining.report import training_section
from moras.retraining.summary import ModelSummary
from moras.storage.files import read_json


def comparison_content(folder: Path, record: dict[str, Any]) -> Content:
    results = folder / ("validation" if record["settings"].get("split") == "val" else "")
    if not record["finished"] or not (results / "results.json").exists():
        return _under_way(folder)
    summary = read_json(results / "results.json")
    opening = Opening(
        "Comparison",
        ["None is recommended: the rows differ in data or ε, or lack validation images."],
    )
    if best := summary["recommended"]:
        reason = "It has the best sum of clean and PGD-10 accuracy on validation images: "
        reason += f"{best['validation']}."
        opening = Opening(f"Recommended: {best['label']}", [reason])
    pictures = [
        Picture(path.read_bytes(), _caption(path.stem), wide=not path.stem.startswith("time-"))
        for path in sorted((results / "figures").glob("*.svg"))
    ]
    return Content(opening, [Section("Results", summary["notes"], summary["rows"], pictures)])


def _caption(name: str) -> str:
    captions = {"curves": "Training, with a line for each seed.", "landscapes": "Loss landscapes."}
    return captions.get(name, f"Training time and accuracy: {name.removeprefix('time-')}.")


def _under_way(folder: Path) -> Content:
    members = []
    for path in sorted(folder.glob("models/*/settings.json")):
        settings = read_json(path)
        name = f"{settings['arch'][:19]}, {settings['method']}"
        members.append(ModelSummary.read(path.parent, name, f"seed {settings['seed']}"))
    trained = sum(member.card is not None for member in members)
    done = f"{trained} of {len(members)} models are trained."
    table = Section("Models", rows=[member.row() for member in members])
    return Content(
        Opening("No recommended model yet", [done]), [table, *training_section(folder, members)]
    )
