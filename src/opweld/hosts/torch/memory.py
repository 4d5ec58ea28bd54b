"""torch tensors to and from bare memory, for Python kernels and `explain`."""

from __future__ import annotations

import ctypes as c

import torch

from opweld._errors import DispatchError
from opweld.core import abi
from opweld.core.marshal import Memory
from opweld.hosts.torch.signature import DTYPES, dtype_name

_CAPSULE_NAME = b"dltensor"
_libc = c.CDLL(None)
_libc.malloc.restype = c.c_void_p
_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class _Managed(c.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (("tensor", abi.Tensor), ("manager", c.c_void_p), ("deleter", c.c_void_p))


def memory_of(tensor: torch.Tensor) -> Memory:
    backend = abi.BACKENDS.get(tensor.device.type.upper())
    if backend is None or tensor.layout != torch.strided:
        raise DispatchError(f"no kernel takes a {tensor.layout} tensor on {tensor.device}")
    device = backend, tensor.device.index or 0
    return Memory(
        tensor.data_ptr(), dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), device
    )


def view(memory: Memory, writable: bool) -> torch.Tensor:
    """torch has no read-only tensors, so `writable` is up to the kernel."""
    if not memory.address:
        device = "cpu" if memory.device[0] == abi.BACKENDS["CPU"] else f"cuda:{memory.device[1]}"
        return torch.empty(memory.shape, dtype=DTYPES[memory.dtype], device=device)
    if any(stride < 0 for stride in memory.strides):
        raise DispatchError("torch has no negative strides; use the layout CONTIGUOUS")
    # torch keeps the struct until the storage goes, and then calls its deleter on it.
    described = memory.to_abi()
    managed = _libc.malloc(c.sizeof(_Managed))
    c.cast(managed, c.POINTER(_Managed))[0] = _Managed(
        described, None, c.cast(_libc.free, c.c_void_p)
    )
    tensor = torch.utils.dlpack.from_dlpack(_new_capsule(managed, _CAPSULE_NAME, None))
    tensor.untyped_storage()._opweld_memory = memory  # type: ignore[attr-defined]
    return tensor
