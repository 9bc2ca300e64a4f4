"""A report's parts on a tuning and on a comparison."""

from functools import partial
from pathlib import Path
from typing import Any

from moras.figures.tuning import trials_by_value
from moras.lineup import Member
from moras.reporting.models import training_section
from moras.reporting.parts import Content, Opening, Picture, Section
from moras.storage.files import Lines, read_json
from moras.tables import conclusion, leader_rows, leaders_heading, trial_rows
from moras.tuning.study import Trial
from moras.tuning.verdict import Leader, Verdict


def of_tuning(folder: Path, record: dict[str, Any]) -> Content:
    lines = sorted(Lines(folder / "trials.jsonl").values, key=lambda line: line["index"])
    trials, settings, sections = [Trial(**line) for line in lines], record["settings"], []
    progress = f"{len(trials)} of {settings['budget']} trials of {settings['arch']} are done."
    opening = Opening("No recommended values yet", [progress])
    if record["finished"]:
        result = read_json(folder / "tuning.json")
        best, leaders = result.pop("best"), [Leader(**each) for each in result.pop("leaders", ())]
        verdict = Verdict(leaders, **result) if leaders else None
        numbers = [(name, f"{value:.4g}", "in best.toml") for name, value in best.items()]
        opening = Opening(
            "Recommended values", [f"{conclusion(verdict, best)}.", progress], numbers
        )
        if verdict:
            sections.append(
                Section("Leaders", [f"{leaders_heading(verdict)}."], leader_rows(verdict))
            )
    if trials:
        caption = "Each trial's best validation accuracy. Trial 0 has the default values."
        picture = Picture.drawn(
            folder, "trials", caption, partial(trials_by_value, trials=trials), wide=True
        )
        sections.append(Section("Trials", rows=trial_rows(trials), pictures=[picture]))
    return Content(opening, sections)


def of_comparison(folder: Path, record: dict[str, Any]) -> Content:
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
        members.append(Member.read(path.parent, name, f"seed {settings['seed']}"))
    trained = sum(member.card is not None for member in members)
    done = f"{trained} of {len(members)} models are trained."
    table = Section("Models", rows=[member.row() for member in members])
    return Content(
        Opening("No recommended model yet", [done]), [table, *training_section(folder, members)]
    )
