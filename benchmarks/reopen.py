"""Times a search command on a finished journal of many made-up candidates, imports aside."""

import argparse
import tempfile
import time
from pathlib import Path

from made_up import lengthen_journal

from moras.cli import execute


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=10_000)
    count = parser.parse_args().candidates
    with tempfile.TemporaryDirectory() as folder:
        words = ["search", "--dataset=digits", "--channels=4", "--cells=2", "--epochs=1"]
        words += ["--population=30", "--out", folder, "--budget"]
        execute([*words, "1"])
        lengthen_journal(Path(folder), count)
        for label, budget in (
            ("reopening", count),
            ("reopening and one more candidate", count + 1),
        ):
            start = time.perf_counter()
            code = execute([*words, str(budget)])
            print(f"{label}: {time.perf_counter() - start:.1f} s, exit code {code}")


if __name__ == "__main__":
    main()
