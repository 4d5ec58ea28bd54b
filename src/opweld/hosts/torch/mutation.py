"""Tells autograd of writes to inout tensors, so that it refuses a saved value that has changed."""

from __future__ import annotations

from typing import Any

import torch

from opweld.hosts.arguments import tensors_in
from opweld.hosts.torch import private
from opweld.hosts.torch.entry import Entry


def bump_versions(entry: Entry, keys: Any, args: list[Any]) -> Any:
    written = [
        tensor
        for declared, arg in zip(entry.op.inputs, args, strict=False)
        if declared.mutable
        for tensor in tensors_in(arg)
    ]
    torch.autograd.graph.increment_version(written)
    with private.BelowInplaceOrView():
        return entry.redispatch(keys & private.AFTER_INPLACE_OR_VIEW, *args)
