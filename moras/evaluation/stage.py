"""Evaluations side by side, a chunk at a time."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors.numpy import save

from moras.evaluation.chunks import ILLUSTRATION, Chunk, evaluation_workers
from moras.evaluation.plan import Evaluation
from moras.evaluation.result import EvaluationResult
from moras.evaluation.store import Evaluations
from moras.output import terminal
from moras.storage.files import write_bytes
from moras.training.transfer import transferred
from moras.workers.pool import Failure
from moras.workers.progress import watching

Work = list[tuple[int, Chunk]]  # each chunk with its evaluation's place


def evaluate_all(evaluations: Sequence[Evaluation]) -> list[EvaluationResult | Failure]:
    """Evaluates models in locked folders, one to each. Gives each result, or why there is none."""
    by_images: dict[str, list[Evaluation]] = {}
    for evaluation in evaluations:
        by_images.setdefault(evaluation.images.fingerprint(), []).append(evaluation)
    results: dict[Path, EvaluationResult | Failure] = {}
    for members in by_images.values():
        group = Group(members)
        group.do(
            [(i, chunk) for i, evaluation in enumerate(members) for chunk in evaluation.chunks]
        )
        while work := group.follow_ups():
            group.do(work)
        for i, evaluation in enumerate(members):
            results[evaluation.out] = group.failures.get(i) or evaluation.publish(group.stores[i])
    return [results[evaluation.out] for evaluation in evaluations]


class Group:
    """Evaluations on the same images, which their workers share."""

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.evaluations, self.hardware = evaluations, evaluations[0].context.hardware
        self.stores: list[Evaluations] = [evaluation.store() for evaluation in evaluations]
        self.failures: dict[int, Failure] = {}
        need = max(evaluation.target.bytes_needed for evaluation in evaluations)
        chunks = [chunk for evaluation in evaluations for chunk in evaluation.chunks]
        self.allocation = evaluation_workers(self.hardware, chunks, need)

    def follow_ups(self) -> Work:
        return [
            (i, chunk)
            for i, (evaluation, store) in enumerate(zip(self.evaluations, self.stores, strict=True))
            if i not in self.failures
            for chunk in evaluation.follow_ups(store)
            if not store.has(chunk)
        ]

    def do(self, work: Work, *, illustrate: bool = False) -> None:
        missing = [(i, chunk) for i, chunk in work if not self.stores[i].has(chunk)]
        total, left = (sum(chunk.cost for _, chunk in part) for part in (work, missing))
        unillustrated = [
            (i, ILLUSTRATION)
            for i, evaluation in enumerate(self.evaluations)
            if (illustrate or evaluation.checks) and i not in self.failures
            if not evaluation.is_illustrated
        ]
        if not missing and not unillustrated:
            return
        arrays = self._arrays(missing)
        done = f"{len(work) - len(missing)} of {len(work)} chunks are done"
        terminal.note(f"Evaluating with {self.allocation}: {done}")
        pool, whole = (
            self.hardware.pool(self.allocation, arrays),
            total + sum(c.cost for _, c in unillustrated),
        )
        with watching(pool, "Evaluating", whole, total - left, lambda k: k[1].cost) as progress:
            for i, chunk in sorted(missing + unillustrated, key=lambda key: -key[1].cost):
                evaluation = self.evaluations[i]
                task = evaluation.task(chunk, f"transferred/{i}")
                pool.submit((i, chunk), evaluation.illustrating if chunk == ILLUSTRATION else task)
            while pool.unfinished:
                (i, chunk), result = pool.next_result()
                self._keep(i, chunk, result)
                progress.done += chunk.cost

    def _arrays(self, missing: Work) -> dict[str, Any]:
        arrays = self.evaluations[0].images.arrays("test")
        for i in sorted({i for i, chunk in missing if chunk.attack == "transfer"}):
            path, source = self.evaluations[i].transfer_file, self.evaluations[i].transfer_source()
            made = transferred(path, *source, self.hardware, self.allocation.threads)
            arrays[f"transferred/{i}"] = made["transferred"]
        return arrays

    def _keep(self, i: int, chunk: Chunk, result: Any) -> None:
        evaluation = self.evaluations[i]
        if isinstance(result, Failure):
            name = evaluation.target.name
            reason = f"cannot evaluate {name} under {chunk.attack}: {result.reason}"
            self.failures.setdefault(i, replace(result, reason=reason))
        elif chunk != ILLUSTRATION:
            self.stores[i].add(chunk, *result)
            own = evaluation.settings
            group = f"{own.split} {own.checkpoint} {own.norm} {own.epsilon:.3g}"
            accuracy = {chunk.name: fmean(result[0])}
            evaluation.context.curves.add(evaluation.out, group, chunk.stop, accuracy)
        else:
            write_bytes(evaluation.illustration, save(result))
