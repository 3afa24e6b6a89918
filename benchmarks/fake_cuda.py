"""Fake CUDA tensors that can be differentiated on a machine without a GPU. Import this before torch; it needs g++."""

import ctypes
import importlib.util
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

# Autograd asks CUDA for its current device and stream. These two stand-ins answer in its place.
_SOURCE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {
class NoDevice : public CUDAHooksInterface {
 public:
  explicit NoDevice(CUDAHooksArgs) {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  bool isBuilt() const override { return true; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, NoDevice)
}

extern "C" void replace_device_guard() {
  static c10::impl::FakeGuardImpl<c10::kCUDA> stand_in;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &stand_in);
}
"""

with tempfile.TemporaryDirectory() as _folder:
    _torch, _built = Path(importlib.util.find_spec("torch").origin).parent, f"{_folder}/no_device.so"
    _paths = f"-I{_torch}/include", f"-L{_torch}/lib", f"-Wl,-rpath,{_torch}/lib"
    _line = ["g++", "-xc++", "-", "-std=c++20", "-fPIC", "-shared", "-o", _built, *_paths, "-ltorch_cpu", "-lc10"]
    subprocess.run(_line, input=_SOURCE, text=True, check=True)
    _library = ctypes.CDLL(_built)


@contextmanager
def h100() -> Iterator[None]:
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    _library.replace_device_guard()
    answers = {"is_bf16_supported": True, "amp.common.amp_definitely_not_available": False}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", return_value=answer))
        stack.enter_context(
            mock.patch("torch.nn.attention.varlen._cudnn_version_and_major_capability", return_value=(0, 9))
        )
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield
