"""Repeated work as CUDA graphs, each of which must first give the result of an eager run."""

import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fpbetter.runtime import random_state, set_random_state

Work = Callable[[], None]
Groups = Sequence[Sequence[Tensor]]

# Eager runs come first. They tune cuDNN and make the optimiser's state. Rare work gets no graph.
EAGER_RUNS, MAX_GRAPHS = 2, 64
# As a share of what the run changed. A GPU's sums vary, and that can flip the sign of a gradient.
TOLERANCE = 0.2
ROOM = 2.5  # times the memory of one run


@cache
def _side_stream(device: torch.device) -> Any:
    """One for the whole process, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class CudaRecorder:
    """Its graphs share their memory, which is safe because none of them leaves a result there."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.has_captured = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """On the stream that captures, which cannot be the default one."""
        torch.cuda.synchronize(self.device)
        # A capture cannot free cached memory, so it must find enough that is free already.
        if torch.cuda.mem_get_info(self.device)[0] < 2 * torch.cuda.memory_reserved(self.device):
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.device)):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    def capture(self, work: Work) -> Work:
        """Not through `torch.cuda.graph`, which stays on its own stream if a capture fails."""
        if not self.has_captured:
            self._require_room()
        graph, self.has_captured = torch.cuda.CUDAGraph(), True
        with self.aside(), _undisturbed():
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                with _refusing_waits():
                    work()
            finally:
                self._end(graph)
        return graph.replay

    def _require_room(self) -> None:
        """A graph keeps its memory, and eager work like that which has just run needs its own."""
        held = torch.cuda.memory_allocated(self.device)
        unused = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        if ROOM * (torch.cuda.max_memory_allocated(self.device) - held) > unused - held:
            raise MemoryError("the GPU has too little memory for them")

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 then leaves the allocator and the generator in their capturing state.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting an old graph would break a capture, and torch warns of its prototypes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait for the GPU then raises in Python, before it can spoil the capture."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}  # by device type


class Graphs:
    """Runs work that changes tensors in place, and replays each kind that keeps coming back.

    Work of one kind must always launch the same operations on the same tensors.
    """

    def __init__(self, device: torch.device, name: str) -> None:
        self.device, self.name, self.has_failed = device, name, False
        self.clear()

    def clear(self) -> None:
        self.replays: dict[Hashable, Work] = {}
        self._runs: Counter[Hashable] = Counter()
        self._recorder = RECORDERS[self.device.type](self.device)

    def run(
        self,
        kind: Hashable,
        work: Work,
        results: Callable[[], Groups],
        scratch: Sequence[Tensor] = (),
    ) -> None:
        """`work` may change the `results`, which are compared a group at a time, and `scratch`."""
        self._runs[kind] += 1
        if kind in self.replays:
            self.replays[kind]()
        elif self.has_failed or self._runs[kind] <= EAGER_RUNS or len(self.replays) >= MAX_GRAPHS:
            work()
        else:
            self._run_and_capture(kind, work, results(), scratch)

    def _run_and_capture(
        self, kind: Hashable, work: Work, results: Groups, scratch: Sequence[Tensor]
    ) -> None:
        """Whatever becomes of the graph, the tensors end as the eager run left them."""
        before = _Snapshot(results, scratch, self.device)
        with self._recorder.aside():
            work()
        eager = _Snapshot(results, scratch, self.device)
        try:
            replay = self._recorder.capture(work)
            before.restore()
            replay()
            _check(results, eager.results, before.results)
            self.replays[kind] = replay
        except Exception as error:  # whatever the cause, eager kernels still work
            self.has_failed, self.replays = True, {}
            _say_once(self.name, str(error).strip().partition("\n")[0] or type(error).__name__)
        eager.restore()


class _Snapshot:
    def __init__(self, results: Groups, scratch: Sequence[Tensor], device: torch.device) -> None:
        self._live, self._device = [*results, scratch], device
        self._copies = [[tensor.detach().clone() for tensor in group] for group in self._live]
        self.results, self._random = self._copies[:-1], random_state(device)

    @torch.no_grad()
    def restore(self) -> None:
        for live, copies in zip(self._live, self._copies, strict=True):
            for tensor, copy in zip(live, copies, strict=True):
                tensor.copy_(copy)
        set_random_state(self._random, self._device)


def _check(replayed: Groups, eager: Groups, before: Groups) -> None:
    for groups in filter(all, zip(replayed, eager, before, strict=True)):
        ours, right, start = (torch.cat([t.detach().flatten().float() for t in g]) for g in groups)
        gap, change = torch.stack([(ours - right).norm(), (right - start).norm()]).tolist()
        # A training that diverges is reported as such, and is not the graph's fault.
        if change < torch.inf and not gap <= TOLERANCE * change:
            raise ArithmeticError("a replay differed from the eager result")


@cache
def _say_once(name: str, reason: str) -> None:
    logging.getLogger("fpbetter").warning("%s goes on without CUDA graphs: %s", name, reason)
