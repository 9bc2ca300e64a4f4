"""Times a search command on a finished journal of many made-up candidates, imports aside."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

import moras.commands  # noqa: F401  (imported before the clock starts)
from moras.cli import execute
from search_spaces import find_space


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=10_000)
    count, rng = parser.parse_args().candidates, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        words = ["search", "--dataset=digits", "--channels=4", "--cells=2", "--epochs=1"]
        words += ["--population=30", "--out", folder, "--budget"]
        execute([*words, "1"])
        real = json.loads(Path(folder, "candidates.jsonl").read_text())
        asked = [
            {"index": index, "genes": find_space("darts").random(rng)} for index in range(count)
        ]
        finished = [
            real | line | {"accuracy": {name: rng.random() for name in real["accuracy"]}}
            for line in asked
        ]
        for name, lines in (("asked.jsonl", asked), ("candidates.jsonl", finished)):
            Path(folder, name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        for label, budget in (
            ("reopening", count),
            ("reopening and one more candidate", count + 1),
        ):
            start = time.perf_counter()
            code = execute([*words, str(budget)])
            print(f"{label}: {time.perf_counter() - start:.1f} s, exit code {code}")


if __name__ == "__main__":
    main()
