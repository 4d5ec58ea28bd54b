"""Arrays of libraries that opweld has never heard of."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import opweld


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Old(Foreign):
    """From before DLPack 1.0, with the address split into a base and an offset."""

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        words = (ctypes.c_uint64 * 6).from_address(address)
        words[0], words[5] = words[0] - 8, 8
        return capsule


@pytest.mark.parametrize("kind", [Foreign, Old])
def test_offsets_and_strides(kind, zoo):
    assert opweld.ops.hadamard(kind(np.arange(5.0)[1:])).tolist() == [10, -2, -4, 0]
    strided = kind(np.arange(8.0).reshape(4, 2).T)
    assert opweld.ops.hadamard(strided).tolist() == [[12, -4, -8, 0], [16, -4, -8, 0]]
    dense = np.ones((2, 3))
    assert zoo.probe(kind(dense))[0] == dense.ctypes.data
    assert zoo.copy(kind(np.ones((0, 3)))).shape == (0, 3)
    assert "is not contiguous" in opweld.ops.hadamard.explain(strided)


def test_a_dtype_that_numpy_cannot_import():
    y = opweld.ops.hadamard(Foreign(torch.ones(2, dtype=torch.bfloat16)))
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [2, 0])


def test_writes(demo, zoo):
    total = np.ones(2)
    zoo.add_into(Foreign(total), Foreign(np.ones(2)))
    demo.rescale(Foreign(total), 3.0, out=Foreign(total))
    assert total.tolist() == [6, 6]
    total.flags.writeable = False
    with pytest.raises(opweld.ValidationError, match="written in place, but it is read-only"):
        zoo.add_into(Foreign(total), np.ones(2))


def test_a_view_keeps_its_memory_alive(zoo):
    flat = zoo.heads(Foreign(np.full((64, 64, 64), 7.0)), 2)[1]
    gc.collect()
    assert flat.min() == flat.max() == 7


def test_refusals(demo):
    with pytest.raises(opweld.ValidationError, match="x cannot be read through DLPack"):
        demo.rescale(Foreign(torch.ones(2, requires_grad=True)))
    elsewhere = Foreign(np.ones(2))
    elsewhere.__dlpack_device__ = lambda: (7, 0)
    with pytest.raises(opweld.DispatchError, match=r"only on a CUDA device.* on device type 7"):
        demo.rescale(elsewhere)
    with pytest.raises(opweld.ValidationError, match="weight must be on the CPU"):
        opweld.ops.rms_norm(np.ones(2), elsewhere)
