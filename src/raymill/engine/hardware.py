"""The device, the precision that suits it, and how the process is set up for it."""

import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
import torch

from raymill.errors import InputError
from raymill.ops.simulation import is_gpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# About what a worker and its readers take before they hold a model.
_WORKER_BYTES = 1 << 30


def local_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("scale.device is cuda, but torch finds no GPU on this machine")
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def check_room(wanted: str, workers: int) -> None:
    """Whether this machine can hold the workers. On CPU they may share cores, but not memory."""
    gpus = torch.cuda.device_count() if wanted != "cpu" else 0  # counting opens no context in the driver
    if wanted == "cuda" and not gpus:
        local_device(wanted)
    if gpus and workers > gpus:
        raise InputError(f"scale.workers is {workers}, each with a GPU, but this machine has only {gpus}")
    if workers > (most := max(2, psutil.virtual_memory().total // _WORKER_BYTES)):
        raise InputError(f"scale.workers is {workers}, but this machine's memory holds {most} at most")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return torch.float32 if not is_gpu(device) else torch.bfloat16 if has_bf16 else torch.float16
    if precision == "bf16" and not has_bf16:
        raise InputError(f"train.precision is bf16, which the {describe(device)} lacks; use fp16")
    return DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype, cached: bool = False) -> AbstractContextManager[Any]:
    """The cache holds a 16-bit copy of every trained weight, which pays only where passes follow each other."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cached)


@contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def start_afresh(device: torch.device, share: float) -> None:
    """For a process that has trained before, and that may have only a share of its GPU."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.set_per_process_memory_fraction(float(share), device)


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator and cuBLAS raise a plain RuntimeError.
    said = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory|ALLOC_FAILED", str(error))
    return bool(said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
