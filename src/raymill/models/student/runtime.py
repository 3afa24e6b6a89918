"""Running a teacher or a student in onnxruntime."""

from pathlib import Path
from typing import Any

import numpy as np

from raymill.errors import InputError, needs_extra

TYPES = "token_type_ids"
INPUTS = ("input_ids", "attention_mask", TYPES)
_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # it would print each error that it also raises


def open_session(file: Path, threads: int = 1, device: str = "cpu") -> Any:
    with needs_extra("onnx"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    on_gpu = device != "cpu" and _CUDA in onnxruntime.get_available_providers()
    session = onnxruntime.InferenceSession(file, options, [_CUDA] * on_gpu + ["CPUExecutionProvider"])
    if device == "cuda" and _CUDA not in session.get_providers():
        raise InputError("onnxruntime cannot use the GPU here; install onnxruntime-gpu, or give --device cpu")
    return session


def on_gpu(session: Any) -> bool:
    return _CUDA in session.get_providers()


def run(session: Any, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The first output, for texts of one segment."""
    given = dict(zip(INPUTS, (ids, mask, np.zeros_like(ids)), strict=True))
    taken = {needed.name: given[needed.name] for needed in session.get_inputs()}
    return np.asarray(session.run([session.get_outputs()[0].name], taken)[0])
