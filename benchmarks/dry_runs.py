"""Sets each command's dry run beside its real time, and two workers beside one."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLI = [sys.executable, Path(__file__).parents[1] / "cli.py"]
SEARCH = "search --budget 24 --train-images 1500 --val-images 300"
COMMANDS = {
    "digits": "search --dataset digits",
    "retraining": "retrain --arch RACL --epochs 1 --train-images 8000 --val-images 300 "
    "--test-images 300 --attacks pgd-20",
    "two workers": f"{SEARCH} --workers 2",
    "one worker": f"{SEARCH} --workers 1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10 as class folders")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    args, real = parser.parse_args(), {}
    for name in args.only:
        words = COMMANDS[name].split() + ([] if name == "digits" else ["--data-dir", args.data])
        threads = {"OMP_NUM_THREADS": "1"} if "worker" in name else {}
        with tempfile.TemporaryDirectory() as folder:
            command, env = [*CLI, *words, "--out", folder], os.environ | threads
            printed = subprocess.check_output([*command, "--dry-run"], env=env, text=True)
            amount, unit = re.search(r"and about ([\d.]+) (s|min)", printed).groups()
            estimate, start = float(amount) * (60 if unit == "min" else 1), time.perf_counter()
            subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
            real[name] = time.perf_counter() - start
        error = estimate / real[name] - 1
        print(
            f"{name}: dry run {estimate:.0f} s, real {real[name]:.0f} s, {error:+.0%}", flush=True
        )
    if {"one worker", "two workers"} <= real.keys():
        print(f"two workers are {real['one worker'] / real['two workers']:.2f} times as fast")


if __name__ == "__main__":
    main()
