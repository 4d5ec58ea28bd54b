"""`lib.op(...)` with torch tensors.

Every call goes through the dispatcher, so modes, subclasses, autocast, tracing and the profiler
see it. The fast path skips only the Autograd key, whose kernel is in Python, and only when it has
shown that nothing is being differentiated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opweld.core.package import LoadedPackage
from opweld.hosts import arguments
from opweld.hosts.torch import native, private
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.registry import binding_of
from opweld.hosts.torch.signature import DTYPES, dtype_name, to_torch
from opweld.spec import model as m
from opweld.spec.types import Type
from opweld.spec.values import Refusal

# Written out for each op, since a loop over the arguments would cost as much as the call.
_TEMPLATE = """\
def call({args}):
    if compiling():
        return traced({args})
    if not (binding.active and {plain_attrs} and {plain_tensors}):
        return general({args})
    try:
        if (
            (grad_enabled() and ({may_need_grad}))
            or forward_ad._current_level >= 0
            or transforms_active()
            or function_mode_active()
        ):
            return dispatch({args})
        with BelowAutograd():
            return dispatch({args})
    except (ValueError, RuntimeError) as error:
        raise translated(error) from error.__cause__
"""
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def caller(package: LoadedPackage, op: str) -> Callable[..., Any]:
    binding = binding_of(package)
    entry = binding.entries[op]

    def general(*args: Any) -> Any:
        if not binding.active:
            binding.activate()
        args = tuple(map(_pinned, args))
        plain = arguments.normalise(package.name, entry.op, args, _tensor)
        try:
            return entry.call(*_for_torch(entry.op, plain))
        except (ValueError, RuntimeError) as error:
            raise native.translated(error) from error.__cause__

    scope = {
        "binding": binding,
        "compiling": torch.compiler.is_dynamo_compiling,
        "traced": _traced(entry),
        "general": general,
        "dispatch": entry.call,
        "translated": native.translated,
        "grad_enabled": torch.is_grad_enabled,
        "PLAIN": _PLAIN,
        "dtype": torch.dtype,
        "forward_ad": private.forward_ad,
        "transforms_active": private.transforms_active,
        "function_mode_active": private.function_mode_active,
        "is_legacy_batched": private.is_legacy_batched,
        "BelowAutograd": private.BelowAutograd,
        "SUPPORTED": frozenset(DTYPES.values()),
    }
    exec(compile(_source(entry.op), f"<opweld torch {entry.name}>", "exec"), scope)
    return scope["call"]  # type: ignore[no-any-return]


def _source(op: m.Op) -> str:
    names = [f"a{i}" for i in range(len(op.params))]

    def for_each(tensor: m.Tensor, name: str, test: str, absent: bool) -> str:
        """`test` of the tensor `{0}`; `absent` is its value for one that is not given."""
        if tensor.variadic:
            return f"{'all' if absent else 'any'}({test.format('t')} for t in {name})"
        if tensor.optional:
            return f"({absent} if {name} is None else {test.format(name)})"
        return f"({test.format(name)})"

    inputs = list(zip(op.inputs, names, strict=False))
    plain = [f"type({name}) is list and {name}" for tensor, name in inputs if tensor.variadic]
    plain += [for_each(*pair, "type({0}) in PLAIN", True) for pair in inputs]
    wants_grad = "{0}.requires_grad or is_legacy_batched({0})"
    attrs = zip(op.attrs, names[len(inputs) :], strict=True)
    return _TEMPLATE.format(
        args=", ".join(names),
        plain_attrs=" and ".join(_is_plain(name, attr.type) for attr, name in attrs) or "True",
        plain_tensors=" and ".join(plain),
        may_need_grad=" or ".join(for_each(*pair, wants_grad, False) for pair in inputs),
    )


def _is_plain(name: str, of: Type) -> str:
    """A test that passes only values which torch takes as `coerce` would."""
    if of.optional:
        return f"({name} is None or {_is_plain(name, of.required)})"
    match of.kind:
        case "list":
            each = _is_plain(f"{name}i", of.element)
            return f"type({name}) in (list, tuple) and all({each} for {name}i in {name})"
        case "int":
            return f"type({name}) is int and -(2**63) <= {name} < 2**63"
        case "float":
            return f"(type({name}) is float or type({name}) is int and abs({name}) < 2**53)"
        case "string" | "enum":
            return f"type({name}) is str and {name}.isascii()"
        case "dtype":
            return f"type({name}) is dtype and {name} in SUPPORTED"
    return f"type({name}) is bool"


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
