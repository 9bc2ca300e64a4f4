"""Retrains finalists and their rivals for equal time, and prints paired differences.

Results are kept in --out, so the script continues where it stopped.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from scipy.stats import t

import moras
from search_spaces import find_space

SEEDS, RANDOM_GENOMES = (1, 2, 3), 5
SCORING = {"attacks": "margin", "checks": False, "device": "cpu", "workers": 1}


def trainings(row: str) -> list[dict]:
    """A row is random-SPACE, a search's folder, or an architecture, each perhaps with @LATENCY."""
    name, _, latency = row.partition("@")
    limit = {"max_latency": latency} if latency else {}
    if name.startswith("random-"):
        space, rng = name.removeprefix("random-"), np.random.default_rng(2027)
        genomes = [find_space(space).random(rng) for _ in range(RANDOM_GENOMES)]
        return [{"arch": g, "space": space, "seed": 1 + i} for i, g in enumerate(genomes)]
    network = {"search": name} if Path(name).is_dir() else {"arch": name}
    return [network | limit | {"seed": seed} for seed in SEEDS]


def outcomes(args: argparse.Namespace, row: str) -> tuple[np.ndarray, float]:
    """Trainings x images x (clean, worst case), and the highest latency."""
    found, latencies = [], []
    for number, own in enumerate(trainings(row)):
        out = args.out / f"{Path(row).name}-{number}"
        common = {"dataset": "cifar10", "data_dir": args.data, "time_budget": args.time}
        if number and "random" not in row and not out.exists():  # a network is timed once
            first = json.loads((args.out / f"{Path(row).name}-0/settings.json").read_text())
            timed = ("channels", "steps", "validations", "max_channels")
            common |= {name: first[name] for name in timed}
        result = moras.retrain(out=out, **common, **SCORING, **own)
        with (out / result.evaluation.outcomes).open() as file:
            found.append([[int(r["clean"]), int(r["worst_case"])] for r in csv.DictReader(file)])
        latencies.append(result.latency)
    return 100 * np.array(found), max(latencies)


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The 95% interval has the variance of the paired images, and that between trainings."""
    paired = ours.mean(0) - theirs.mean(0)
    variances = [side.mean(1).var(ddof=1) / len(side) for side in (ours, theirs)]
    deviation = np.sqrt(paired.var(ddof=1) / len(paired) + sum(variances))
    return f"{paired.mean():+.1f} ± {t.ppf(0.975, len(ours) + len(theirs) - 2) * deviation:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", help="the first is set against each of the others")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--time", default="63s")
    parser.add_argument("--out", type=Path, default=Path("runs/searching"))
    args = parser.parse_args()
    results = {row: outcomes(args, row) for row in args.rows}
    first = results[args.rows[0]][0]
    print("| network | clean | worst case | latency | the first's lead: clean | worst case | sum |")
    for row, (own, latency) in results.items():
        pairs = [(first[..., k], own[..., k]) for k in (0, 1)] + [(first.sum(2), own.sum(2))]
        leads = ["" if own is first else difference(*pair) for pair in pairs]
        figures = [f"{share:.1f}%" for share in own.mean((0, 1))]
        print("|", " | ".join([row, *figures, f"{latency} ms", *leads]), "|")


if __name__ == "__main__":
    main()
