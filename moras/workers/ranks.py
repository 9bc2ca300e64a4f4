"""A pool with one slot, whose task runs on several processes that share each training step."""

import os
import re
import socket
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import distributed

from moras.workers.pool import Arrays, Attempt, Failure, Partial, Pool, Task, Worker
from moras.workers.processes import ProcessPool

LOST_A_PEER = "onnection (closed|reset)|Broken pipe|remote process exited"


@dataclass(frozen=True)
class AsRank:
    task: Task
    rank: int
    count: int
    meeting_place: Path

    def __call__(self, worker: Worker) -> Generator[Any, None, Any]:
        # The ranks share a machine, so none listens to the network.
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        if loopback:
            os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        has_nccl = worker.device.startswith("cuda") and distributed.is_nccl_available()
        store = distributed.FileStore(str(self.meeting_place), self.count)  # type: ignore[attr-defined]
        distributed.init_process_group(
            "nccl" if has_nccl else "gloo", store=store, rank=self.rank, world_size=self.count
        )
        result = self.task(replace(worker, distributed=True))
        while isinstance(result, Generator):
            try:
                partial = next(result)
                yield from [partial] if self.rank == 0 else []
            except StopIteration as end:
                result = end.value
        distributed.destroy_process_group()
        return result if self.rank == 0 else None


class RankPool(Pool):
    """If any rank fails, all are ended, and the task starts again from its last checkpoint."""

    def __init__(self, devices: Sequence[str], threads: int, arrays: Arrays, deadline: float):
        super().__init__(1, deadline)
        self.ranks = ProcessPool(devices, threads, arrays, deadline)
        self.result: Any = None

    def _start(self, slot: int, task: Task) -> None:
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.ranks.size):
            self.ranks.running[rank] = Attempt(rank, task)
            self.ranks._start(
                rank, AsRank(task, rank, self.ranks.size, Path(self.folder.name, "store"))
            )

    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        ended = self.ranks._wait(seconds)
        if 0 in self.ranks.running:
            self.running[0].share_done = self.ranks.running[0].share_done
        if not ended or isinstance(ended[1], Partial):
            return ended
        rank, result = ended
        if isinstance(result, Failure):
            self.close()
            return 0, replace(result, kind="kill") if re.search(
                LOST_A_PEER, result.reason
            ) else result
        del self.ranks.running[rank]
        self.result = result if rank == 0 else self.result
        if self.ranks.running:
            return None
        self.folder.cleanup()
        return 0, self.result

    def close(self) -> None:
        self.ranks.close()
        self.ranks.running.clear()
        if hasattr(self, "folder"):
            self.folder.cleanup()
