"""Fake and meta tensors, from the spec's shape rules."""

from __future__ import annotations

from typing import Any

import torch

from opweld._errors import ValidationError
from opweld.hosts.arguments import tensors_in
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.signature import DTYPES
from opweld.spec.values import TensorInfo


def outputs(entry: Entry, args: list[Any]) -> Any:
    call = entry.check(entry.values(args))
    given = [
        (p.name, t) for p, arg in zip(entry.op.inputs, args, strict=False) for t in tensors_in(arg)
    ]
    first_name, first = given[0]
    for name, tensor in given:
        if tensor.device != first.device:
            raise ValidationError(
                f"{entry.name}: {name} must be on the same device as {first_name}"
            )

    def empty(output: TensorInfo) -> torch.Tensor:
        shape = [
            torch.library.get_ctx().new_dynamic_size() if n is None else n for n in output.shape
        ]
        return torch.empty(shape, dtype=DTYPES[output.dtype], device=first.device)

    return entry.as_result([empty(output) for output in call.outputs])
