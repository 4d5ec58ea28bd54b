"""Each installed host must give what the guarded call gave. This runs in a sandbox per host.

The frameworks are reached as a user reaches them, so that this shares no code with the adapters.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from opweld._errors import DispatchError, Error, SetupError
from opweld.api.library import Library, load
from opweld.hosts.numpy import dtype_named
from opweld.spec import model as m
from opweld.verify.arrays import Array, dense
from opweld.verify.cases import labelled
from opweld.verify.compare import Tensors, disagreement
from opweld.verify.guarded import Call
from opweld.verify.hooks import Hooks
from opweld.verify.inputs import Arguments
from opweld.verify.results import Finding, Options, Report
from opweld.verify.sandbox import watched

_START = 600  # seconds for an import, and for an adapter that is built on first use


class _Unable(Exception):
    """The host has no way to make this call."""


class _NumPy:
    def __init__(self, library: Library) -> None:
        self.library = library

    def to_host(self, array: Array, strides: tuple[int, ...] | None) -> Any:
        if strides is None:
            return dense(array)
        reach = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        memory = bytearray(sum(map(abs, reach)) + array.itemsize)
        view: Array = np.ndarray(
            array.shape, array.dtype, memory, -sum(n for n in reach if n < 0), strides
        )
        view[...] = array
        return view

    def from_host(self, tensor: Any) -> Array:
        return dense(tensor)

    def run(self, op: m.Op, call: Call) -> dict[str, Array]:
        arguments = dict(call.arguments)
        for tensor in op.inputs:
            given = labelled(tensor, arguments[tensor.name])
            items = [self.to_host(array, call.strides.get(label)) for label, array in given]
            arguments[tensor.name] = (items if tensor.variadic else items[0]) if items else None
        returned = self.library[op.name](**arguments)
        pairs = self.results(op, arguments, returned)
        return {label: self.from_host(y) for pair in pairs for label, y in labelled(*pair)}

    def results(self, op: m.Op, arguments: Arguments, returned: Any) -> list[tuple[m.Tensor, Any]]:
        values = (returned,) if len(op.outputs) == 1 else returned or ()
        inouts = [(tensor, arguments[tensor.name]) for tensor in op.inputs if tensor.mutable]
        return inouts + list(zip(op.outputs, values, strict=True))


class _Torch(_NumPy):
    def __init__(self, library: Library) -> None:
        self.library, self.torch = library, import_module("torch")
        library.register("torch")

    def to_host(self, array: Array, strides: tuple[int, ...] | None) -> Any:
        dtype = getattr(self.torch, array.dtype.name)
        if array.size == 0:
            return self.torch.empty(array.shape, dtype=dtype)
        view = super().to_host(array, strides if min(strides or (-1,)) >= 0 else None)
        flat = self.torch.frombuffer(view.base or bytearray(view.tobytes()), dtype=dtype)
        return flat.as_strided(view.shape, [stride // view.itemsize for stride in view.strides])

    def from_host(self, tensor: Any) -> Array:
        dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
        flat = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1))
        data = flat.view(self.torch.uint8).numpy().tobytes() if tensor.numel() else b""
        return np.frombuffer(data, dtype).reshape(tuple(tensor.shape))


HOSTS: dict[str, type[_NumPy]] = {"numpy": _NumPy, "torch": _Torch}


def hosts_to_try(options: Options, report: Report) -> list[str]:
    found = []
    for host in HOSTS if options.hosts is None else dict.fromkeys(("numpy", *options.hosts)):
        if importlib.util.find_spec(host) is None:
            if options.hosts is not None:
                raise SetupError(f"{host} is not installed")
            report.skip(None, "hosts", f"{host} is not installed")
        elif options.sanitize and host != "numpy":
            report.skip(None, "hosts", f"{host} is not run under sanitizers")
        else:
            found.append(host)
    return found


class Host:
    def __init__(
        self,
        name: str,
        library: str,
        ops: Mapping[str, m.Op],
        hooks: Mapping[str, Hooks],
        options: Options,
    ) -> None:
        self._name, self._ops, self._hooks = name, ops, hooks
        self._broken = None
        with watched(f"starting {name}", _START):
            self._numpy = _NumPy(load(library))
            try:
                self._host = HOSTS[name](self._numpy.library)
            except (ImportError, Error) as error:
                self._broken = f"it does not start: {error}"

    def examine(self, call: Call, want: Tensors, timeout: float) -> str | None:
        """Returns why the host cannot make the call, if it cannot."""
        op = self._ops[call.op]
        if self._broken:
            return self._broken
        if call.strides and any(tensor.strict or tensor.mutable for tensor in op.inputs):
            call = Call(call.op, call.arguments)
        try:
            with watched(f"{op.name} in {self._name}", 3 * timeout):
                got = self._host.run(op, call)
        except (_Unable, DispatchError) as error:
            return str(error)
        except Exception as error:
            if any(tensor.strict for tensor in op.inputs) and "cannot be copied" in str(error):
                return str(error)
            raise Finding("hosts", f"{self._name} raises {type(error).__name__}: {error}") from None

        def again(arguments: Arguments) -> Tensors | None:
            with suppress(Error), watched(f"{op.name}'s kernel", timeout):
                return self._numpy.run(op, Call(op.name, arguments))
            return None

        for label in got.keys() & want.keys():
            if got[label].dtype != want[label].dtype:
                found = f"{label} is {got[label].dtype} and not {want[label].dtype}"
                raise Finding("hosts", f"in {self._name}, {found}")
        with np.errstate(all="ignore"):
            tolerance = self._hooks[op.name].tolerance
            if problem := disagreement(op, call.arguments, got, want, tolerance, again):
                raise Finding("hosts", f"in {self._name}, {problem}")
        return None
