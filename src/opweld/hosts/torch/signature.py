"""An op's torch schema, and arguments on their way in and out of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from opweld.hosts.arguments import map_tensors
from opweld.hosts.torch import private
from opweld.spec import dtypes
from opweld.spec import expr as e
from opweld.spec import model as m
from opweld.spec.check_tensors import viewed
from opweld.spec.types import Type
from opweld.spec.values import TensorInfo

# Saved models name the overload, and leave out arguments that equal their defaults. So an
# overload's signature is frozen, and another signature of the op needs another overload.
OVERLOAD = "v1"

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in dtypes.ALL}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SCALARS = {"string": "str", "enum": "str", "dtype": "ScalarType"}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def info(tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(dtype_name(tensor.dtype), list(tensor.shape), tensor)


def to_torch(value: Any, of: Type) -> Any:
    """An attribute's value, or an absent list of tensors, as torch takes it."""
    if isinstance(value, (list, tuple)):
        return [to_torch(item, of.element) for item in value]
    if of.kind == "dtype":
        return DTYPES[value] if isinstance(value, str) else value
    if value is None:
        return [] if of.kind == "list" and of.element.kind == "tensor" else None
    return value


def from_torch(value: Any, of: Type) -> Any:
    if of.innermost.kind == "tensor":
        return map_tensors(info, value) or None
    if isinstance(value, list | tuple):
        return [from_torch(item, of.element) for item in value]
    if of.kind == "float" and type(value) is int:
        return float(value)
    return dtype_name(value) if isinstance(value, torch.dtype) else value


class Signature:
    def __init__(self, op: m.Op) -> None:
        # A default can be followed only by defaults. Keyword-only parameters would lift that, but
        # torch's own wrappers cannot take every name as a keyword.
        parts: list[str] = []
        self._defaults: list[Any] = []  # of the last parameters
        for param in reversed(op.params):
            if isinstance(param, m.Tensor):
                kind, has_default, default = _tensor_type(op, param), param.optional, None
            else:
                kind, has_default, default = (
                    _attr_type(param.type),
                    param.has_default,
                    param.default,
                )
            default = to_torch(default, param.type)
            allowed = has_default and len(self._defaults) == len(parts)
            spelled = _spell_default(kind, default) if allowed else None
            self._defaults[:0] = [default] if spelled else []
            parts.insert(0, f"{kind} {param.name}" + (f"={spelled}" if spelled else ""))
        self._required = len(parts) - len(self._defaults)
        results = ", ".join(_tensor_type(op, output) for output in op.outputs)
        results = results if len(op.outputs) == 1 else f"({results})"
        self.schema = f"{op.function_name}.{OVERLOAD}({', '.join(parts)}) -> {results}"
        # All that is fixed once the op is registered.
        self.identity = (
            self.schema + " effect" * op.effect + " nondeterministic" * op.nondeterministic
        )

    def bind(self, args: Sequence[Any]) -> list[Any]:
        """All the arguments. torch leaves out those at the end that equal their defaults."""
        return [*args, *self._defaults[len(args) - self._required :]]


def _tensor_type(op: m.Op, tensor: m.Tensor) -> str:
    bases = {y.name: e.mentioned_names(viewed(y.view.tree)).pop() for y in op.outputs if y.view}
    base = bases.get(tensor.name, tensor.name)
    text = "Tensor"
    if tensor.mutable or base in bases.values():
        position = [param.name for param in op.inputs].index(base)
        text += f"(a{position}{'!' * tensor.mutable})"
    return text + ("[]" if tensor.variadic else "?" * tensor.optional)


def _attr_type(of: Type) -> str:
    text = (
        f"{_attr_type(of.element)}[]"
        if of.kind == "list"
        else "SymInt"
        if of.symbolic
        else _SCALARS.get(of.kind, of.kind)
    )
    return text + "?" * of.optional


def _spell_default(kind: str, value: Any) -> str | None:
    """None for a default that torch's schema grammar cannot hold exactly, such as infinity."""

    def spell(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(spell, item))}]"
        return f'"{item}"' if isinstance(item, str) else repr(item)

    if isinstance(value, str) and not (value.isascii() and value.isprintable()):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    try:
        arguments = private.parse_schema(f"f({kind} x={spell(value)}) -> ()").arguments
    except (RuntimeError, IndexError, ValueError):
        return None
    exact = len(arguments) == 1 and repr(arguments[0].default_value) == repr(value)
    return spell(value) if exact else None
