"""Mixed precision, by the op's `autocast` policy."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import torch

from opweld.hosts.arguments import map_tensors, tensors_in
from opweld.hosts.torch import private
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.signature import dtype_name
from opweld.spec import model as m
from opweld.spec.types import DTYPE

_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)


def run(entry: Entry, args: list[Any]) -> Any:
    if entry.op.autocast:  # another build of the op may have been the one with a policy
        _cast_inputs(entry.op, entry.op.autocast.text, args)
    with private.without_autocast():
        return entry.call(*args)


def _cast_inputs(op: m.Op, policy: str, args: list[Any]) -> None:
    inputs = list(zip(op.inputs, args, strict=False))
    tensors = [tensor for _, arg in inputs for tensor in tensors_in(arg)]
    match policy:
        case "lower":
            target = torch.get_autocast_dtype(tensors[0].device.type)
        case "promote":
            found = [tensor.dtype for tensor in tensors if tensor.dtype in _ELIGIBLE]
            target = reduce(torch.promote_types, found or [torch.float32])
        case _:
            target = torch.float32

    # An inout tensor cannot be cast, so whatever shares its type variable follows it.
    # So does a tensor whose dtype an attribute gives.
    pinned = {
        t.dtype_name: item.dtype
        for t, arg in inputs
        if t.mutable and not t.accumulated
        for item in tensors_in(arg)
    }
    pinned |= {
        a.name: v for a, v in zip(op.attrs, args[len(inputs) :], strict=True) if a.type == DTYPE
    }
    for i, (declared, arg) in enumerate(inputs):
        dtype = pinned.get(declared.dtype_name, target)
        allowed = op.dtypes_of(declared)
        if dtype_name(dtype) not in allowed:
            dtype = torch.float32
        if not declared.mutable and dtype in _ELIGIBLE and dtype_name(dtype) in allowed:
            args[i] = map_tensors(partial(_cast, dtype), arg)


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype in _ELIGIBLE else tensor
