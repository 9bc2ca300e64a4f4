"""The figure of a tuning."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from moras.tuning.study import Trial

MARKERS = {"complete": "o", "pruned": "x", "failed": "v"}
MOST_NUMBERED = 40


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
        for trial in trials[:MOST_NUMBERED]:
            point = (trial.params[name], trial.value)
            axes.annotate(str(trial.index), point, (5, 3), textcoords="offset points")
        axes.set(xlabel=name)
    panels[0].set(ylabel="validation accuracy under PGD-10")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend()
