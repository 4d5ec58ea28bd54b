"""`lib.op(...)` with torch tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opweld.core.package import LoadedPackage
from opweld.hosts import arguments
from opweld.hosts.torch import native
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.registry import binding_of
from opweld.hosts.torch.signature import DTYPES, dtype_name, to_torch
from opweld.spec import model as m
from opweld.spec.values import Refusal


def caller(package: LoadedPackage, op: str) -> Callable[..., Any]:
    binding = binding_of(package)
    entry = binding.entries[op]

    def dispatched(*args: Any) -> Any:
        plain = arguments.normalise(package.name, entry.op, list(map(_pinned, args)), _tensor)
        try:
            return entry.call(*_for_torch(entry.op, plain))
        except (ValueError, RuntimeError) as error:
            raise native.translated(error) from error.__cause__

    traced = _traced(entry)
    direct = binding.autograd[op].direct(dispatched, entry.op.autocast is not None)

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return traced(*args)
        if not binding.active:
            binding.activate()
        return direct(*args)

    return call


def _traced(entry: Entry) -> Callable[..., Any]:
    """What torch.compile sees: the op and nothing else."""
    call = entry.signature.by_position(entry.overload)
    lists = tuple(i for i, tensor in enumerate(entry.op.inputs) if tensor.variadic)
    dtypes = tuple(i for i, p in enumerate(entry.op.params) if p.type.innermost.kind == "dtype")

    def traced(*args: Any) -> Any:
        values = list(args)
        for i in lists:
            values[i] = [] if values[i] is None else list(values[i])
        for i in dtypes:
            values[i] = _dtype(values[i])
        return call(*values)

    return traced


def _dtype(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_dtype(item) for item in value]
    return DTYPES[value] if isinstance(value, str) else value


def _for_torch(op: m.Op, plain: list[Any]) -> list[Any]:
    count = len(op.inputs)
    attrs = zip(op.attrs, plain[count:], strict=True)
    return [*plain[:count], *(to_torch(value, attr.type) for attr, value in attrs)]


def _pinned(value: Any) -> Any:
    """A symbolic number's value, since an attribute is a constant of the traced graph."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool)):
        if isinstance(value, symbolic):
            return plain(value)
    return value


def _tensor(declared: m.Tensor, label: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise Refusal(f"{label} must be a torch tensor, got {arguments.describe(value)}")
    if dtype_name(value.dtype) not in DTYPES:
        raise Refusal(f"{label} has dtype {dtype_name(value.dtype)}, which opweld does not support")
    return value
