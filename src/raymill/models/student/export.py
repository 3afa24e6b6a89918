"""The fp32 and int8 ONNX files, each checked against torch."""

import copy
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
    from onnxruntime import quantization
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    from raymill.models.student import graph

FP32, INT8 = "bert.student.fp32.onnx", "bert.student.int8.onnx"
# A file is one protobuf message.
MAX_PARAMETERS = 500_000_000
# The largest root mean square error, over that of torch's vectors. Rounding to int8 gives a few hundredths.
_TOLERANCES = {FP32: 1e-3, INT8: 0.3}


def write_graphs(model: Student, folder: Path, batched: bool) -> None:
    proto = graph.build(model, batched)
    onnx.save(proto, folder / FP32)
    add_pre_process_metadata(proto)  # the graph needs none
    # With all eight bits, the products overflow on x86 cores that lack VNNI.
    quantization.quantize_dynamic(proto, folder / INT8, ["MatMul", "Gather"], per_channel=True, reduce_range=True)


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
    model = model if model.rows.is_cpu else copy.deepcopy(model).cpu()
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
