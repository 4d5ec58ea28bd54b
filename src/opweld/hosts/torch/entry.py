"""An op that torch's dispatcher has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opweld.hosts.torch import private
from opweld.hosts.torch.signature import OVERLOAD, Signature, from_torch
from opweld.spec import model as m
from opweld.spec.validate import CheckedCall


class Entry:
    """One library's view of it. Builds of one op share the overload but not their rules."""

    def __init__(self, package: str, op: m.Op, signature: Signature, function: int) -> None:
        self.function = function  # the core's handle
        self.package, self.op, self.signature = package, op, signature
        self.name = f"{package}.{op.name}"
        self.overload = getattr(getattr(getattr(torch.ops, package), op.function_name), OVERLOAD)
        # Both take every argument by position; `redispatch` takes the dispatch keys first.
        self.call = signature.by_position(private.raw_call(self.overload))
        self.redispatch = signature.by_position(private.raw_redispatch(self.overload), leading=1)

    def values(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as the spec's rules see them."""
        return [
            from_torch(arg, param.type) for param, arg in zip(self.op.params, args, strict=True)
        ]

    def check(self, values: Sequence[Any]) -> CheckedCall:
        return CheckedCall(self.package, self.op, values, private.holds)

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        return (result,) if len(self.op.outputs) == 1 else tuple(result or ())

    def as_result(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
