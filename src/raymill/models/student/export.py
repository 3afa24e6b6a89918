"""The student as fp32 and int8 ONNX files that take the teacher's ids, each checked against torch."""

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raymill.engine.recipe import Batch
from raymill.errors import RaymillError, needs_extra
from raymill.models.student import runtime
from raymill.models.student.model import Student
from raymill.sources.teacher_vectors.examples import Text, collate
from raymill.sources.teacher_vectors.token_map import UNK

with needs_extra("onnx"):
    import onnx
    from onnx import TensorProto, helper, numpy_helper
    from onnxruntime import quantization
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

OPSET, OUTPUT = 18, "logits"
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes open the file
_MASKED = -1e9  # added to the attention scores of padding
FP32, INT8 = "bert.student.fp32.onnx", "bert.student.int8.onnx"
# A file is one protobuf message.
MAX_PARAMETERS = 500_000_000
# The largest root mean square error, over that of torch's vectors. Rounding to int8 gives a few hundredths.
_TOLERANCES = {FP32: 1e-3, INT8: 0.3}


class _Graph:
    """The student as ONNX nodes. `torch.onnx.export` takes over five seconds, and each run and trial saves twice."""

    def __init__(self, model: Student, int8: bool) -> None:
        self.shape, self.eps, self.int8 = model.shape, model.norm.eps, int8
        self.weights = {name: weight.numpy() for name, weight in model.weights().items()}
        # Embeddings that were never trained are left out, so that the model refuses inputs that would need them.
        self.weights["position_embedding.weight"] = self.weights["position_embedding.weight"][: self.shape.accepted]
        self.weights["type_embedding.weight"] = self.weights["type_embedding.weight"][:1]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def name(self, value: Any) -> str:
        """A value's name. Anything but a name becomes a constant: floats as float32, and integers as they are."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self.name, inputs)), [output or name], name, **attributes))
        return output or name

    def linear(self, states: str, prefix: str, outputs: slice = slice(None)) -> str:
        matmul = self.op("MatMul", states, self.weights[f"{prefix}weight"][outputs].T)
        return self.op("Add", matmul, self.weights[f"{prefix}bias"][outputs])

    def look_up(self, table: np.ndarray, rows: str) -> str:
        """In int8 each row has its own scale. onnxruntime's one for the table would be set by a few large values."""
        if not self.int8:
            return self.op("Gather", table, rows)
        scales = np.abs(table).max(1, keepdims=True).clip(min=1e-12) / 127
        rounded = self.op("Gather", np.rint(table / scales).astype(np.int8), rows)
        return self.op("Mul", self.op("Cast", rounded, to=TensorProto.FLOAT), self.op("Gather", scales, rows))

    def norm(self, states: str, prefix: str) -> str:
        scale, bias = self.weights[f"{prefix}weight"], self.weights[f"{prefix}bias"]
        return self.op("LayerNormalization", states, scale, bias, epsilon=self.eps)

    def attention(self, states: str, bias: str, prefix: str) -> str:
        hidden, heads = self.shape.hidden, self.shape.heads

        def by_head(part: int, order: list[int]) -> str:
            projected = self.linear(states, f"{prefix}in_proj_", slice(part * hidden, (part + 1) * hidden))
            return self.op("Transpose", self.op("Reshape", projected, [0, 0, heads, hidden // heads]), perm=order)

        query, key, value = by_head(0, [0, 2, 1, 3]), by_head(1, [0, 2, 3, 1]), by_head(2, [0, 2, 1, 3])
        scores = self.op("Mul", self.op("MatMul", query, key), (hidden // heads) ** -0.5)
        mixed = self.op("MatMul", self.op("Softmax", self.op("Add", scores, bias)), value)
        joined = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, hidden])
        return self.linear(joined, f"{prefix}out_proj.")

    def feed_forward(self, states: str, prefix: str) -> str:
        inner = self.linear(states, f"{prefix}linear1.")
        # Opset 18 has no Gelu. onnxruntime fuses this spelling of it.
        gate = self.op("Add", self.op("Erf", self.op("Div", inner, math.sqrt(2))), 1.0)
        return self.linear(self.op("Mul", self.op("Mul", inner, gate), 0.5), f"{prefix}linear2.")

    def layer(self, states: str, bias: str, prefix: str) -> str:
        attention = partial(self.attention, bias=bias, prefix=f"{prefix}self_attn.")
        for block, norm in (
            (attention, f"{prefix}norm1."),
            (partial(self.feed_forward, prefix=prefix), f"{prefix}norm2."),
        ):
            # An Add would be fused with the next norm, into a kernel that takes three times as long on a CPU.
            states = self.op("Sum", states, block(states if self.shape.post_norm else self.norm(states, norm)))
            states = self.norm(states, norm) if self.shape.post_norm else states
        return states

    def embed(self, token_map: np.ndarray) -> str:
        ids, _, types = runtime.INPUTS
        # The tokens that are read as [UNK] share its row.
        table = self.weights["token_embedding.weight"]
        own = (table != table[UNK]).any(1) | (np.arange(len(table)) <= UNK)
        self.weights["token_embedding.weight"], rows = table[own], np.where(own, np.cumsum(own) - 1, UNK)[token_map]
        length = self.op("Gather", self.op("Shape", ids), 1)
        # Gather, unlike Slice, names the cause when a text is longer than the table.
        keys = {"token": self.op("Gather", rows, ids), "position": self.op("Range", 0, length, 1), "type": types}
        token, position, kind = (self.look_up(self.weights[f"{n}_embedding.weight"], at) for n, at in keys.items())
        return self.op("Add", token, self.op("Add", kind, position))


def build_graph(model: Student, batched: bool, int8: bool = False) -> onnx.ModelProto:
    """With `int8`, only the embeddings are rounded."""
    graph, shape = _Graph(model, int8), model.shape
    padding = graph.op("Sub", 1.0, graph.op("Cast", runtime.INPUTS[1], to=TensorProto.FLOAT))
    bias = graph.op("Unsqueeze", graph.op("Mul", padding, _MASKED), [1, 2])
    states = graph.embed(model.token_map.ids)
    states = graph.norm(states, "norm.") if shape.post_norm else states
    for number in range(shape.layers):
        states = graph.layer(states, bias, f"encoder.layers.{number}.")
    vectors = states if shape.post_norm else graph.linear(graph.norm(states, "norm."), "projection.")
    graph.op(*(("Identity", vectors) if batched else ("Squeeze", vectors, [0])), output=OUTPUT)
    given: list[str | int] = ["batch" if batched else 1, "sequence"]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, given) for name in runtime.INPUTS]
    if not shape.token_types:  # an input that has a value already may be left out
        graph.constants.append(numpy_helper.from_array(np.zeros((1, 1), np.int64), runtime.TYPES))
        inputs[-1] = helper.make_tensor_value_info(runtime.TYPES, TensorProto.INT64, [None, None])
    output = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [*given[not batched :], shape.width])
    return helper.make_model(
        helper.make_graph(graph.nodes, "student", inputs, [output], graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="raymill",
    )


def write_graphs(model: Student, folder: Path, batched: bool) -> None:
    onnx.save(build_graph(model, batched), folder / FP32)
    proto = build_graph(model, batched, True)
    add_pre_process_metadata(proto)  # or the quantizer warns that it was not preprocessed, which it need not be
    # With all eight bits, the products overflow on x86 cores that lack VNNI.
    quantization.quantize_dynamic(proto, folder / INT8, ["MatMul"], per_channel=True, reduce_range=True)


@torch.no_grad()
def _probes(model: Student) -> list[tuple[np.ndarray, np.ndarray]]:
    """Teacher ids at several lengths, each with torch's vectors."""
    ids, random = model.token_map.ids, np.random.default_rng(0)
    known = np.union1d(np.flatnonzero(ids != UNK), [ids.argmin(), np.argmax(ids == UNK)])
    probes = []
    for length in (2, 17, model.shape.accepted):
        given = random.choice(known, min(length, model.shape.accepted))
        batch = Batch(collate([Text(ids[given], np.zeros(0))]), torch.device("cpu"))
        probes.append((given[None], model.vectors(batch).numpy()))
    return probes


def write(model: Student, folder: Path, batched: bool) -> dict[str, Any]:
    """Returns each file's size, and its error relative to torch's vectors."""
    model = model if model.read_as.is_cpu else copy.deepcopy(model).cpu()
    write_graphs(model, folder, batched)
    probes, facts = _probes(model), dict[str, Any]()
    for kind, name in (("fp32", FP32), ("int8", INT8)):
        session, errors = runtime.open_session(folder / name), []
        for given, wanted in probes:
            found = runtime.run(session, given, np.ones_like(given))
            errors.append(float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)))
            if not errors[-1] <= _TOLERANCES[name]:
                raise RaymillError(f"{name} differs from torch by {errors[-1]:.1%} on {given.size} tokens")
        facts |= {f"onnx_{kind}_bytes": (folder / name).stat().st_size, f"onnx_{kind}_error": max(errors)}
    return facts
