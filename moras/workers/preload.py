"""Imported by the server that workers are forked from, so that none of them imports torch again."""

import os
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # or Ctrl-C during the imports prints a traceback
# OpenMP threads spin for milliseconds between operations. On a machine that is busy with anything
# else, that made a small network's training over ten times slower. A tenth of this count
# costs a fifth of the speed on a quiet one.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

import torch._dynamo  # noqa: E402, F401  (every optimiser imports it on first use)
