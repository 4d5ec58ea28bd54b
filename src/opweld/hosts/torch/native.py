"""adapter.cc from Python."""

from __future__ import annotations

import ctypes as c
import os

import torch

from opweld._errors import DispatchError, Error
from opweld.core.binding import ERRORS, load_native

_adapter = load_native(os.path.join(os.path.dirname(__file__), "libopweld_torch.so"))
_adapter.opweld_torch_init.restype = c.c_char_p
_adapter.opweld_torch_implement.argtypes = (c.c_char_p, c.c_char_p, c.c_void_p)
_adapter.opweld_torch_rebind.argtypes = (c.c_int32, c.c_void_p)
_adapter.opweld_torch_status_of.argtypes = (c.c_char_p,)

if _missing := _adapter.opweld_torch_init():
    raise DispatchError(f"torch {torch.__version__} lacks {_missing.decode()}, which opweld needs")

free_slots = _adapter.opweld_torch_free_slots
rebind = _adapter.opweld_torch_rebind


def implement(package: str, overload: str, function: int) -> int:
    slot: int = _adapter.opweld_torch_implement(package.encode(), overload.encode(), function)
    if slot < 0:
        raise DispatchError(f"torch refused a kernel for {package}::{overload}")
    return slot


def translated(error: Exception) -> Exception:
    """Our own class for an error of ours that torch has made a ValueError or a RuntimeError."""
    if isinstance(error, Error):
        return error
    status = _adapter.opweld_torch_status_of(str(error).encode(errors="replace"))
    return ERRORS[status](str(error)) if status in ERRORS else error
