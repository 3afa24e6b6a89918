"""The device, the precision that suits it, and how the process is set up for it."""

import ctypes
import platform
from contextlib import AbstractContextManager
from typing import Any

import torch

from raymill.errors import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def local_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("scale.device is cuda, but torch finds no GPU on this machine")
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16 if has_bf16 else torch.float16
    if precision == "bf16" and not has_bf16:
        raise InputError(f"train.precision is bf16, which the {describe(device)} lacks; use fp16")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and a CPU step would fault all its tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
