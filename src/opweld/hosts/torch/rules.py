"""The backward pass and the forward-mode pass of one op, from its `grad` and `tangent` rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from opweld._errors import DispatchError
from opweld.hosts.arguments import map_tensors, tensors_in
from opweld.hosts.derivatives import Derivatives
from opweld.hosts.torch import private
from opweld.hosts.torch.algebra import CallOp, TorchAlgebra, refuse_gradient
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.record import Record, absent, needing_grad, nest
from opweld.hosts.torch.signature import from_torch, info
from opweld.spec import dtypes


class Rules:
    """`backward` and `jvp` are a Function's methods; its `ctx.record` has a Record's fields."""

    def __init__(
        self, entry: Entry, call_op: CallOp, serving: Callable[[], AbstractContextManager[None]]
    ) -> None:
        op = self._op = entry.op
        self._call_op, self._serving = call_op, serving
        self._nondiff = {tensor.name for tensor in op.outputs if tensor.nondiff}
        self.grads = Derivatives(entry.package, op, "grad")
        self.tangents = Derivatives(entry.package, op, "tangent")
        self.saved_by_grads = self.grads.saved([tensor.name for tensor in op.inputs])
        self.saved_by_tangents = self.tangents.saved([tensor.name for tensor in op.outputs])

    def backward(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        record, needs, rules = Record(*ctx.record), ctx.needs_input_grad, self.grads
        results: list[Any] = [None] * len(needs)
        pairs = zip(record.outputs, incoming, strict=True)
        seeds = [
            (name, seed)
            for (name, _), seed in pairs
            if seed is not None and name not in self._nondiff
        ]
        if not seeds:
            return tuple(results)
        covered = list(filter(rules.covers, needing_grad(record.inputs, needs)))
        values = self._values(record, record.saved, ctx.saved_tensors)
        found = self._run(rules, covered, values, nest(incoming, record.outputs), seeds[0][1])
        unused = [(rules.unused(name), seed) for name, seed in seeds if name not in rules.sources]

        for i, (name, _) in enumerate(record.inputs):
            grad = next(found[name]) if name in covered else None
            if not needs[i]:
                continue
            if grad is None:
                why = rules.no_rule(name)
                grad = refuse_gradient(seeds[0][1], record.info(i), why, unless_zero=False)
            for why, seed in unused:
                grad = grad + refuse_gradient(seed, record.info(i), why, unless_zero=True)
            results[i] = grad
        return tuple(results)

    def jvp(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        record, rules = Record(*ctx.record), self.tangents
        count = len(record.inputs)
        names = [
            name
            if record.info(count + i).dtype in dtypes.DIFFERENTIABLE and name not in self._nondiff
            else None
            for i, (name, _) in enumerate(record.outputs)
        ]
        wanted = list(dict.fromkeys(filter(None, names)))
        pairs = zip(record.inputs, incoming, strict=False)
        seeds = [(name, seed) for (name, _), seed in pairs if seed is not None]
        if not wanted or not seeds:
            return (None,) * len(names)
        for name in wanted:
            if not rules.covers(name):
                raise DispatchError(rules.no_rule(name))
        for name, _ in seeds:
            if name not in rules.sources:
                raise DispatchError(rules.unused(name))
        with private.as_builtin_tangent(
            ctx.saved_tensors if self.saved_by_tangents else ()
        ) as saved:
            values = self._values(record, self.saved_by_tangents, saved)
            found = self._run(
                rules, wanted, values, nest(incoming[:count], record.inputs), seeds[0][1]
            )
        return tuple(next(found[name]) if name else None for name in names)

    def _values(
        self, record: Record, names: Collection[str], saved: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        """What rules can name. A tensor that was not saved has only its shape and dtype."""
        op, layout, kept = self._op, [*record.inputs, *record.outputs], iter(saved)
        infos = [
            info(next(kept)) if name in names else record.info(i)
            for i, (name, _) in enumerate(layout)
        ]
        values = dict.fromkeys(tensor.name for tensor in op.inputs) | absent(op.outputs)
        attrs = zip(op.attrs, record.attrs, strict=True)
        return values | nest(infos, layout) | {a.name: from_torch(v, a.type) for a, v in attrs}

    def _run(
        self,
        rules: Derivatives,
        targets: list[str],
        values: dict[str, Any],
        seeds: dict[str, Any],
        like: torch.Tensor,
    ) -> dict[str, Any]:
        """For each target, an iterator over its tensors' derivatives."""
        named = {
            name: map_tensors(lambda seed: None if seed is None else info(seed), seeds.get(name))
            for name in rules.sources
        }
        # Without autocast, the rules run in the dtypes that the forward pass ran in.
        with self._serving(), private.without_autocast():
            results = rules.run(targets, values, named, TorchAlgebra(self._call_op, like.device))
        return {name: (item.tensor for item in tensors_in(results[name])) for name in targets}
