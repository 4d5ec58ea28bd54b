"""ONNX Runtime: each op is a node of its own name, in the package's domain."""

from __future__ import annotations

import ctypes as c
import os
from typing import Any

import onnxruntime

from opweld._errors import DispatchError
from opweld.core.binding import load_native
from opweld.core.package import LoadedPackage

_ADAPTER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libopweld_onnx.so")
_select = load_native(_ADAPTER).opweld_onnx_select
_select.restype, _select.argtypes = None, (c.c_void_p,)


def register(package: LoadedPackage, *args: Any) -> None:
    if len(args) != 1 or not isinstance(args[0], onnxruntime.SessionOptions):
        raise TypeError('register("onnxruntime", options) takes one onnxruntime.SessionOptions')
    _select(package.module.handle)
    try:
        args[0].register_custom_ops_library(_ADAPTER)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise DispatchError(str(error)) from None
    finally:
        _select(None)


def on_load(package: LoadedPackage) -> None:
    """Nothing is registered for the process: a session keeps the library that it was made with."""
