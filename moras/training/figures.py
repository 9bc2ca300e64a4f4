"""Figures of trained models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

History = Sequence[Mapping[str, Any]]
MARKERS = "os^vD"


def _legend(figure: Figure, count: int) -> None:
    figure.set_figheight(4 + 0.1 * count)
    figure.legend(loc="outside lower center", ncols=2)


def accuracy_against_time(
    figure: Figure, points: Mapping[str, tuple[Sequence[float], Sequence[float]]], attack: str
) -> None:
    """Each label has its seeds' minutes and accuracies."""
    axes = figure.subplots()
    for place, (label, (minutes, shares)) in enumerate(points.items()):
        deviation = np.std(shares, ddof=1) if len(shares) > 1 else None
        marker = MARKERS[place // 10 % len(MARKERS)]  # colours repeat after ten
        axes.errorbar(np.mean(minutes), np.mean(shares), deviation, fmt=marker, label=label)
    axes.set(xlabel="training time in minutes", ylabel=f"accuracy under {attack}", xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, len(points))


def training_curves(figure: Figure, histories: Mapping[str, Sequence[History]]) -> None:
    """A line for each seed. In a collapse, FGSM's accuracy rises while PGD's falls."""
    figure.set_figwidth(9)
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name in zip(panels, ("clean", "fgsm", "pgd-10"), strict=True):
        for place, (label, seeds) in enumerate(histories.items()):
            for seed, history in enumerate(seeds):
                axes.plot(
                    [epoch["number"] for epoch in history],
                    [epoch["validation"].get(name, math.nan) for epoch in history],
                    ("-", "--", ":")[place // 10 % 3],
                    marker="." if len(history) < 20 else "",
                    color=f"C{place}",
                    label=label if name == "clean" and not seed else None,
                )
        axes.set(title=name, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    panels[0].set(ylabel="validation accuracy", ylim=(0, None))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, len(histories))


def loss_landscapes(figure: Figure, losses: Mapping[str, Sequence[Sequence[float]]]) -> None:
    columns = min(3, len(losses))
    rows = math.ceil(len(losses) / columns)
    figure.set_size_inches(4 * columns, 3.6 * rows)
    for place, (label, grid) in enumerate(losses.items(), 1):
        axes: Any = figure.add_subplot(rows, columns, place, projection="3d")
        shares = np.linspace(-1, 1, len(grid))
        axes.plot_surface(*np.meshgrid(shares, shares), np.array(grid), cmap="viridis")
        axes.set(title=label, xlabel="Rademacher", ylabel="PGD-100", zlabel="loss")
        axes.set(xticks=(-1, 0, 1), yticks=(-1, 0, 1))
        axes.set_box_aspect(None, zoom=0.85)
