"""A tuning's report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from moras.output.parts import Content, Opening, Picture, Section
from moras.storage.files import read_json
from moras.tuning.study import Trial, TrialJournal
from moras.tuning.verdict import (
    Leader,
    Verdict,
    conclusion,
    leader_rows,
    leaders_heading,
    trial_rows,
)

MARKERS = {"complete": "o", "pruned": "x", "failed": "v"}
MAX_NUMBERED = 40


def trials_by_value(figure: Figure, trials: Sequence[Trial]) -> None:
    names = list(trials[0].params)
    figure.set_size_inches(9, 3.6)
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for state, marker in MARKERS.items():
            if own := [trial for trial in trials if trial.state == state]:
                axes.plot(
                    [t.params[name] for t in own], [t.value for t in own], marker, label=state
                )
        for trial in trials[:MAX_NUMBERED]:
            point = (trial.params[name], trial.value)
            axes.annotate(str(trial.index), point, (5, 3), textcoords="offset points")
        axes.set(xlabel=name)
    panels[0].set(ylabel="validation accuracy under PGD-10")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend()


def tuning_content(folder: Path, record: dict[str, Any]) -> Content:
    trials, settings, sections = TrialJournal(folder).in_order(), record["settings"], []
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
