"""A model as ONNX and torch.export files, which are kept only if they agree with the original."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from moras.errors import RunError, one_line
from moras.results import Exported
from moras.storage.files import write_bytes
from moras.storage.folder import check_writable
from moras.storage.model import ModelCard, StoredModel

INPUT, OUTPUT, OPSET = "images", "logits", 18
CHECKED_BATCHES, TOLERANCE = (1, 7), 1e-3  # of the largest logit, or of 1


def export_model(folder: Path, out: Path | None, checkpoint: str) -> Exported:
    stored, out = StoredModel.open(folder, checkpoint), out or folder
    model, card = stored.module().requires_grad_(False), stored.card
    check_writable(out)
    try:
        with _without_exporters_chatter():
            program, onnx = _converted(model, card)
            reloaded = torch.export.load(io.BytesIO(program)).module()
        session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    except Exception as error:  # a user's space may hold anything
        raise RunError(f"cannot export the model in {stored.folder}: {one_line(error)}") from None

    def on_onnxruntime(x: Tensor) -> Tensor:
        return torch.from_numpy(session.run([OUTPUT], {INPUT: x.numpy()})[0])

    difference = max(
        _difference(model, card, "torch.export", reloaded),
        _difference(model, card, "ONNX", on_onnxruntime),
    )
    stem = "model" if checkpoint == "best" else checkpoint
    files = Exported(out / f"{stem}.onnx", out / f"{stem}.pt2", difference)
    write_bytes(files.onnx, onnx)
    write_bytes(files.torch_export, program)
    return files


def _converted(model: nn.Module, card: ModelCard) -> tuple[bytes, bytes]:
    about = {"classes": json.dumps(card.classes), "preprocessing": card.preprocessing}
    example, shapes = (torch.zeros(2, *card.image_shape),), ({0: torch.export.Dim("batch")},)
    program, content = torch.export.export(model, example, dynamic_shapes=shapes), io.BytesIO()
    for node in program.graph.nodes:  # it names files on this machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, content, extra_files=about)
    onnx = torch.onnx.export(
        program,
        input_names=[INPUT],
        output_names=[OUTPUT],
        opset_version=OPSET,
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert onnx
    onnx.model.metadata_props.update(about)
    return content.getvalue(), onnx.model_proto.SerializeToString()


@torch.no_grad()
def _difference(
    model: nn.Module, card: ModelCard, kind: str, copy: Callable[[Tensor], Tensor]
) -> float:
    generator, largest = torch.Generator().manual_seed(0), 0.0
    for count in CHECKED_BATCHES:
        x = torch.rand(count, *card.image_shape, generator=generator)
        expected = model(x)
        difference = float((copy(x) - expected).abs().max())
        if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
            raise RunError(
                f"the {kind} file's logits are off by {difference:.2g}, so none was written"
            )
        largest = max(largest, difference)
    return largest


@contextmanager
def _without_exporters_chatter() -> Iterator[None]:
    """They warn of their own internals; the comparison shows whether the files are right."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
