"""Runs textbook.py as a process, and measures any process's peak memory."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TEXTBOOK = Path(__file__).with_name("textbook.py")


def run_measured(command: list[object]) -> tuple[subprocess.CompletedProcess[str], int]:
    """Also returns the peak bytes of the process and its children, shared pages counted once."""
    arguments, peak = [str(word) for word in command], 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = psutil.Popen(arguments, stdout=out, stderr=err)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                usages = [member.memory_full_info() for member in family]
                peak = max(peak, sum(getattr(usage, "pss", usage.rss) for usage in usages))
            time.sleep(2)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, process.wait(), out.read(), err.read()), peak


def run_textbook(data: Path, genes: list[int], **options: object) -> tuple[dict, int]:
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    genome = ",".join(map(str, genes))
    done, peak = run_measured(
        [sys.executable, TEXTBOOK, "candidate", "--data", data, "--genes", genome, *flags]
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), peak
