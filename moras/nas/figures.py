"""Figures of a search."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pymoo.indicators.hv import HV
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from moras.nas.archive import Archive
from moras.nas.candidates import Candidate
from moras.nas.repeats import averaged

Edges = Sequence[tuple[str, str, str]]
MAX_POINTS = 200


def hypervolume_over_time(
    archive: Archive, candidates: Sequence[Candidate], figure: Figure
) -> None:
    values = np.array([archive.objectives.of(candidate) for candidate in candidates])
    volume = HV(ref_point=np.array(archive.objectives.worst))
    counts = np.unique(np.linspace(1, len(values), MAX_POINTS).round().astype(int))
    axes = figure.subplots()
    axes.step(counts, [volume(values[:count]) for count in counts], where="post")
    axes.set(xlabel="trainings", ylabel="hypervolume of single trainings")


def fronts(archive: Archive, candidates: Sequence[Candidate], figure: Figure) -> None:
    """A repeated genome stands at its means. The first front is that of the first population."""
    values = np.array([archive.objectives.of(c) for c in averaged(candidates) if c.fit])
    early = values[: min(archive.objectives.settings.population or 1, (len(values) + 1) // 2)]
    first = early[NonDominatedSorting().do(early, only_non_dominated_front=True)]
    last = np.array([(f.f1, f.f2) for f in archive.finalists if f.on_front])
    axes = figure.subplots()
    many = len(values) > 2000
    axes.scatter(values[:, 0], values[:, 1], s=10, color="0.7", label="candidates", rasterized=many)
    for front, label, size in ((first, "first front", 9), (last, "last front", 5)):
        axes.plot(*front[front[:, 0].argsort()].T, "o-", markersize=size, label=label)
    for finalist in archive.finalists:
        place, point = finalist.name.rpartition("-")[2], (finalist.f1, finalist.f2)
        axes.annotate(place, point, (5, -9), textcoords="offset points")
    axes.set(xlabel="f1: clean error", ylabel="f2: z-score of the error under attack")
    axes.legend()


def cells(figure: Figure, graphs: Mapping[str, Edges]) -> None:
    figure.set_size_inches(5.6 * len(graphs), 3.4)
    panels = figure.subplots(1, len(graphs), squeeze=False)[0]
    for axes, (title, edges) in zip(panels, graphs.items(), strict=True):
        _cell(axes, edges)
        axes.set_title(title)
        axes.set_axis_off()


def _cell(axes: Axes, edges: Edges) -> None:
    """Nodes stand in a row. Each edge has a lane of its own, so that no label hides another."""
    targets = list(dict.fromkeys(target for _, target, _ in edges))
    inputs = sorted({source for source, _, _ in edges} - set(targets), reverse=True)
    place = {name: x for x, name in enumerate([*inputs, *targets])}
    lanes: dict[bool, list[int]] = {True: [], False: []}  # where each lane's last edge ends
    for source, target, label in sorted(edges, key=lambda e: (place[e[0]], place[e[1]])):
        start, end, above = place[source], place[target], bool(label)
        taken = lanes[above]
        lane = next((i for i, stop in enumerate(taken) if stop < start), len(taken))
        taken[lane : lane + 1] = [end]
        y, colour = (lane + 1.4) * (1 if above else -0.7), f"C{start}"
        left, right = start + 0.08, end - 0.08 - 0.015 * lane
        axes.plot([left, left, right], [0, y, y], color=colour, linewidth=1)
        arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 9}
        axes.annotate("", (right, 0), (right, y), arrowprops=arrow)
        axes.text(right - 0.04, y + 0.08, label, ha="right", va="bottom", fontsize="small")
    for name, x in place.items():
        box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": f"C{x}"}
        axes.text(x, 0, name.center(7), ha="center", va="center", bbox=box)
    axes.set(xlim=(-0.5, max(len(place), 1) - 0.5))
    axes.set(ylim=(-0.7 * len(lanes[False]) - 0.8, len(lanes[True]) + 1.4))
