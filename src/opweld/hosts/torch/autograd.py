"""An op's kernel on the Autograd key: backward from `grad`, forward mode from `tangent`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from opweld._errors import DispatchError
from opweld.hosts.arguments import map_tensors, tensors_in
from opweld.hosts.derivatives import Derivatives
from opweld.hosts.torch import native, private
from opweld.hosts.torch.algebra import TorchAlgebra, refuse_gradient
from opweld.hosts.torch.entry import Entry
from opweld.hosts.torch.signature import dtype_name, from_torch, info
from opweld.spec import dtypes
from opweld.spec import model as m
from opweld.spec.values import TensorInfo

# A Function sees a flat row of tensors. A layout gives the place of each: the name that it
# belongs to, and whether that name is a list.
_Layout = Sequence[tuple[str, bool]]


class Autograd:
    def __init__(
        self,
        entry: Entry,
        entries: Mapping[str, Entry],
        serving: Callable[[], AbstractContextManager[None]],
    ) -> None:
        op = self.op = entry.op
        self.entry, self.entries, self.serving = entry, entries, serving
        self.grads = Derivatives(entry.package, op, "grad")
        self.tangents = Derivatives(entry.package, op, "tangent")
        # torch can follow a write to a view only through a Function's first input.
        self.order = sorted(enumerate(op.inputs), key=lambda pair: not pair[1].mutable)
        self.written = {tensor.name for tensor in op.inputs if tensor.mutable}
        self.saved_by_grads = self.grads.saved([tensor.name for tensor in op.inputs])
        self.saved_by_tangents = self.tangents.saved([tensor.name for tensor in op.outputs])
        methods = {"forward": self._forward, "backward": self._backward, "jvp": self._jvp}
        members = {name: staticmethod(method) for name, method in methods.items()}
        self.function: Any = type(op.name, (private.SingleLevelFunction,), members)

    def __call__(self, keys: Any, args: list[Any]) -> Any:
        """Every call goes through the Function: nothing cheaper shows that no input has a tangent."""
        tensors, layout = _flatten((declared, args[i]) for i, declared in self.order)
        if self.written and torch.is_grad_enabled():
            self._refuse_leaves(tensors, layout)
        call = _Call(keys, args, layout)
        if private.transforms_active():
            call.modes = private.autograd_modes()
            flat = private.apply_in_transform(self.function, *tensors, call)
        else:
            flat = self.function.apply(*tensors, call)
        outputs = _nest(flat, call.outputs)
        return self.entry.as_result([outputs[output.name] for output in self.op.outputs])

    def _refuse_leaves(self, tensors: list[torch.Tensor], layout: _Layout) -> None:
        """torch would refuse this too, but only after the write."""
        for tensor, (name, _) in zip(tensors, layout, strict=True):
            base = tensor._base if tensor._base is not None else tensor
            if name in self.written and base.requires_grad and base.is_leaf:
                raise DispatchError(
                    f"{self.entry.name}: {name} is written in place, but it is a leaf that "
                    "requires grad; call the op under torch.no_grad()"
                )

    def _forward(self, ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        *tensors, call = inputs
        keys = call.keys & private.AFTER_AUTOGRAD
        try:
            with private.BelowAutograd():
                if call.modes is None:
                    result = self.entry.redispatch(keys, *call.args)
                else:
                    with private.restored(call.modes):
                        result = self.entry.redispatch(keys, *call.args)
        except (ValueError, RuntimeError) as error:
            raise native.translated(error) from error.__cause__

        outputs, call.outputs = _flatten(
            zip(self.op.outputs, self.entry.as_tuple(result), strict=True)
        )
        if self.written:
            dirty = [i for i, (name, _) in enumerate(call.inputs) if name in self.written]
            outputs += [tensors[i] for i in dirty]
            call.outputs += [call.inputs[i] for i in dirty]
            ctx.mark_dirty(*outputs[len(outputs) - len(dirty) :])
        everything = [*tensors, *outputs]
        call.args = call.args[len(self.op.inputs) :]  # holding the inputs would keep them alive
        call.device = tensors[0].device
        call.metadata = [(tensor.dtype, tensor.shape) for tensor in everything]
        if self.saved_by_grads:
            call.saved = self.grads.saved(self._wanted(ctx, call))
            ctx.save_for_backward(*call.select(call.saved, everything))
        if self.saved_by_tangents:
            ctx.save_for_forward(*call.select(self.saved_by_tangents, everything))
        ctx.set_materialize_grads(False)
        ctx.call = call
        return tuple(outputs)

    @staticmethod
    def _wanted(ctx: Any, call: _Call) -> list[str]:
        pairs = zip(call.inputs, ctx.needs_input_grad, strict=False)
        return list(dict.fromkeys(name for (name, _), needed in pairs if needed))

    def _backward(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        call = ctx.call
        seeds = [
            (name, g) for (name, _), g in zip(call.outputs, incoming, strict=True) if g is not None
        ]
        if not seeds:
            return (None,) * (len(call.inputs) + 1)
        wanted = self._wanted(ctx, call)
        values = self._values(call, call.saved, ctx.saved_tensors)
        covered = list(filter(self.grads.covers, wanted))
        results = self._run(self.grads, covered, values, _nest(incoming, call.outputs), call)

        flat = []
        for i, ((name, _), needed) in enumerate(
            zip(call.inputs, ctx.needs_input_grad, strict=False)
        ):
            grad = next(results[name]) if name in covered else None
            if needed and grad is None:
                grad = refuse_gradient(
                    seeds[0][1], call.info(i), self.grads.no_rule(name), unless_zero=False
                )
            elif needed:
                for source, seed in seeds:
                    if source not in self.grads.sources:
                        why = self.grads.unused(source)
                        grad = grad + refuse_gradient(seed, call.info(i), why, unless_zero=True)
            flat.append(grad if needed else None)
        return (*flat, None)

    def _jvp(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        call, incoming = ctx.call, incoming[:-1]
        infos = [call.info(len(call.inputs) + i) for i in range(len(call.outputs))]
        names = [
            n if y.dtype in dtypes.DIFFERENTIABLE else None
            for (n, _), y in zip(call.outputs, infos, strict=True)
        ]
        wanted = list(dict.fromkeys(filter(None, names)))
        for name in wanted:
            if not self.tangents.covers(name):
                raise DispatchError(self.tangents.no_rule(name))
        for (name, _), seed in zip(call.inputs, incoming, strict=True):
            if wanted and seed is not None and name not in self.tangents.sources:
                raise DispatchError(self.tangents.unused(name))
        saved = ctx.saved_tensors if self.saved_by_tangents else ()
        values = self._values(call, self.saved_by_tangents, saved)
        results = self._run(self.tangents, wanted, values, _nest(incoming, call.inputs), call)
        return tuple(next(results[name]) if name else None for name in names)

    def _values(
        self, call: _Call, names: list[str], saved: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        """What rules can name. A tensor that was not saved has only its shape and dtype."""
        layout, kept = [*call.inputs, *call.outputs], iter(saved)
        infos = [
            info(next(kept)) if name in names else call.info(i)
            for i, (name, _) in enumerate(layout)
        ]
        values = dict.fromkeys(tensor.name for tensor in (*self.op.inputs, *self.op.outputs))
        attrs = zip(self.op.attrs, call.args, strict=True)
        return (
            values
            | _nest(infos, layout)
            | {a.name: from_torch(value, a.type) for a, value in attrs}
        )

    def _run(
        self,
        rules: Derivatives,
        targets: list[str],
        values: dict[str, Any],
        seeds: dict[str, Any],
        call: _Call,
    ) -> dict[str, Any]:
        """For each target, an iterator over its tensors' derivatives."""

        def seed(value: Any) -> Any:
            return map_tensors(lambda g: None if g is None else info(g), value)

        named = {name: seed(seeds.get(name)) for name in rules.sources}
        with self.serving(), private.without_autocast():
            results = rules.run(targets, values, named, TorchAlgebra(self.entries, call.device))
        return {name: (item.tensor for item in tensors_in(results[name])) for name in targets}


class _Call:
    """What a Function keeps of one call. It holds no tensor once the forward pass is over."""

    modes: tuple[bool, bool] | None = None
    saved: list[str] = []  # noqa: RUF012
    outputs: list[tuple[str, bool]]
    metadata: list[tuple[torch.dtype, torch.Size]]  # of the inputs, then the outputs
    device: torch.device

    def __init__(self, keys: Any, args: list[Any], inputs: _Layout) -> None:
        self.keys, self.args, self.inputs = keys, args, inputs

    def info(self, position: int) -> TensorInfo:
        dtype, shape = self.metadata[position]
        return TensorInfo(dtype_name(dtype), list(shape))

    def select(self, names: list[str], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        layout = (*self.inputs, *self.outputs)
        return [tensor for tensor, (name, _) in zip(tensors, layout, strict=True) if name in names]


def _flatten(pairs: Iterable[tuple[m.Tensor, Any]]) -> tuple[list[Any], list[tuple[str, bool]]]:
    tensors, layout = [], []
    for declared, value in pairs:
        if value is not None:
            items = value if declared.variadic else (value,)
            tensors += items
            layout += [(declared.name, declared.variadic)] * len(items)
    return tensors, layout


def _nest(flat: Sequence[Any], layout: _Layout) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for item, (name, is_list) in zip(flat, layout, strict=True):
        if is_list:
            nested.setdefault(name, []).append(item)
        else:
            nested[name] = item
    return nested
