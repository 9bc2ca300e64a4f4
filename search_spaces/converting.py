"""From a module to a torch.export program, and from that to ONNX and its runtime."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

INPUT, OUTPUT, OPSET = "images", "logits", 18


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn of their own internals. A comparison shows whether they did well."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@quietly()
def to_program(model: nn.Module, image_shape: tuple[int, ...]) -> ExportedProgram:
    example, shapes = (torch.zeros(2, *image_shape),), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    for node in program.graph.nodes:  # it names files on this machine
        node.meta.pop("stack_trace", None)
    return program


@quietly()
def to_onnx(program: ExportedProgram, about: Mapping[str, str]) -> bytes:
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
    return bytes(onnx.model_proto.SerializeToString())


def on_onnxruntime(onnx: bytes) -> Callable[[Tensor], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch's turn is next
    session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run([OUTPUT], {INPUT: x.contiguous().numpy()})[0])
