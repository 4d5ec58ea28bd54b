"""What derivative rules compute with, in torch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from opweld._errors import DispatchError
from opweld.hosts.arguments import map_tensors
from opweld.hosts.torch import private
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.signature import DTYPES, info, to_torch
from opweld.spec.values import TensorInfo

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negate": operator.neg,
    "matmul": torch.matmul,
    "transpose": torch.transpose,
    "reshape": torch.reshape,
    "narrow": torch.narrow,
    "sum_to": torch.Tensor.sum_to_size,
    "broadcast_to": torch.broadcast_to,
    "conj": torch.conj,
    "cast": lambda tensor, dtype: tensor.to(DTYPES[dtype]),
}


def apply(function: str, args: list[Any]) -> TensorInfo:
    return info(_FUNCTIONS[function](*(a.tensor if isinstance(a, TensorInfo) else a for a in args)))


def apply_view(function: str, args: list[Any]) -> TensorInfo:
    return info(args[0].tensor.view(args[1])) if function == "reshape" else apply(function, args)


# An op's name, to the op and a function that calls it.
CallOp = Callable[[str], tuple[Entry, Callable[..., Any]]]


class TorchAlgebra:
    apply = staticmethod(apply)
    holds = staticmethod(private.holds)

    def __init__(self, call_op: CallOp, device: torch.device) -> None:
        self._call_op, self._device = call_op, device

    def call(self, op: str, args: list[Any]) -> Any:
        entry, call = self._call_op(op)
        result = call(*(to_torch(a, p.type) for p, a in zip(entry.op.params, args, strict=True)))
        return entry.as_result([map_tensors(info, y) for y in entry.as_tuple(result)])

    def zeros(self, like: TensorInfo) -> TensorInfo:
        return info(torch.zeros(like.shape, dtype=DTYPES[like.dtype], device=self._device))


# torch.compile traces the backward pass whether or not it will run. So the error for a missing
# gradient is an op, which raises when it does run.
_library = torch.library.Library("opweld", "FRAGMENT")
_library.define(
    "refuse_gradient(Tensor seed, SymInt[] shape, ScalarType dtype, str why, bool unless_zero)"
    " -> Tensor"
)


def _zeros(seed: torch.Tensor, shape: list[int], dtype: torch.dtype, *_: Any) -> torch.Tensor:
    return seed.new_zeros(shape, dtype=dtype)


def _refuse(
    seed: torch.Tensor, shape: Any, dtype: Any, why: str, unless_zero: bool
) -> torch.Tensor:
    if not unless_zero or seed.any():
        raise DispatchError(why)
    return _zeros(seed, shape, dtype)


_library.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("opweld::refuse_gradient", _zeros, lib=_library)


def refuse_gradient(seed: torch.Tensor, like: TensorInfo, why: str, *, unless_zero: bool) -> Any:
    """Raises when run, or with `unless_zero` and a seed of zeros, gives zeros shaped as `like`."""
    return torch.ops.opweld.refuse_gradient(
        seed.detach(), like.shape, DTYPES[like.dtype], why, unless_zero
    )
