"""Python functions as kernels, and as the fallback. The core calls them like any others."""

from __future__ import annotations

import ctypes as c
import gc
import operator
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from opweld._errors import KernelError
from opweld.core import abi, marshal
from opweld.core.binding import runtime
from opweld.core.interpreted import ISA
from opweld.core.marshal import Memory
from opweld.core.package import LoadedPackage, op_of_function
from opweld.spec import model as m


class Arrays(Protocol):
    """The host whose tensors the Python code gets."""

    def view(self, memory: Memory, writable: bool) -> Any:
        """The tensor and its views hold `memory`, which is how one that is kept gets noticed."""

    def computing(self) -> AbstractContextManager[Any]: ...


_lock = threading.Lock()
_kernels: dict[tuple[int, str], dict[tuple[Any, ...], Any]] = {}  # by module and origin
_alive: list[Any] = []  # the core, or a thread inside it, may point into these for good
_fallbacks: list[Any] = []


class _Recorded(Exception):
    """The call has failed, and the core knows why."""


class _Tensors:
    """A call's tensors as a host's. Their memory goes when the call ends."""

    def __init__(self, pointer: Any, op: m.Op, arrays: Arrays) -> None:
        self._pointer, self._view = pointer, arrays.view
        self._lent: list[tuple[str, weakref.ref[Any]]] = []
        self._over = False
        context = pointer.contents
        inputs = marshal.read_args(
            context.inputs, op.inputs, lambda p, t: self._lend(p, t, p.mutable)
        )
        outputs = marshal.read_args(context.outputs, op.outputs, self._output)
        attrs = marshal.read_attrs(context.attrs, op)
        self.inputs = dict(zip((t.name for t in op.inputs), inputs, strict=True))
        self.outputs = dict(zip((t.name for t in op.outputs), outputs, strict=True))
        self.attrs = dict(zip((attr.name for attr in op.attrs), attrs, strict=True))

    def _lend(self, param: m.Tensor, tensor: Any, writable: bool) -> Any:
        memory = Memory.of(tensor)
        self._lent.append((param.name, weakref.ref(memory)))
        return self._view(memory, writable)

    def _output(self, param: m.Tensor, tensor: Any) -> Any:
        def allocate(*sizes: int) -> Any:
            self.check_open()
            given = abi.array(c.c_int64, list(map(operator.index, sizes)))
            if self._pointer.contents.allocate_output(self._pointer, tensor, len(given), given):
                raise _Recorded
            return self._lend(param, tensor, True)

        return allocate if param.kernel_sized else self._lend(param, tensor, True)

    def check_open(self) -> None:
        if self._over:
            raise KernelError("this call is over")

    def close(self) -> str | None:
        """The name of a tensor that someone still holds."""
        self._over = True
        self.inputs.clear()
        self.outputs.clear()
        if any(lent() for _, lent in self._lent):
            gc.collect()  # it may be held only by garbage
        return next((name for name, lent in self._lent if lent() is not None), None)


def _run(pointer: Any, op: m.Op, arrays: Arrays, body: Callable[[_Tensors], object]) -> int:
    tensors = None
    try:
        tensors = _Tensors(pointer, op, arrays)
        with arrays.computing():
            returned = body(tensors) is not None
        if returned:
            return marshal.fail(
                pointer,
                abi.FAILED,
                "a Python kernel must write into its outputs, and return nothing",
            )
    except _Recorded:
        return abi.FAILED
    except BaseException as error:  # ctypes would only print it
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return marshal.fail(pointer, abi.FAILED, f"{type(error).__name__} at {where}: {error}")
    finally:
        kept = tensors and tensors.close()
    if kept:
        return marshal.fail(
            pointer,
            abi.FAILED,
            f"a Python kernel kept {kept}, whose memory ends with the call; keep a copy",
        )
    return abi.OK


def add_kernel(
    package: LoadedPackage,
    op: m.Op,
    function: Callable[..., Any],
    backend: str,
    layout: str,
    keys: Sequence[tuple[str, ...]],
    arrays: Arrays,
) -> None:
    """A function of the same name replaces an earlier one, as when a cell is run again."""

    def body(tensors: _Tensors) -> object:
        return function(*tensors.inputs.values(), *tensors.outputs.values(), **tensors.attrs)

    run = abi.Step(lambda pointer, _: _run(pointer, op, arrays, body))
    code = getattr(function, "__code__", None)
    place = (
        os.fsencode(os.path.basename(code.co_filename) if code else "?"),
        code.co_firstlineno if code else 0,
    )
    name = getattr(function, "__qualname__", type(function).__qualname__)
    origin = f"the Python function {getattr(function, '__module__', '')}.{name}"
    kind = abi.BACKENDS[backend], abi.KERNEL_LAYOUTS.index(layout)
    with _lock:
        kernels = dict(_kernels.get((package.module.handle, origin), {}))
        if not name.endswith("<lambda>"):  # all of those have one name
            kernels = {k: v for k, v in kernels.items() if k[0] != op.name or v.code is code}
        for key in keys:
            dtypes = abi.array(abi.Dtype, [marshal.DTYPES[dtype] for dtype in key])
            kernels[op.name, kind, key] = abi.make(
                abi.Kernel, op.name.encode(), *kind, dtypes, run, None, *place
            )
            kernels[op.name, kind, key].code = code
        table = abi.pointers(abi.Kernel, list(kernels.values()))
        library = abi.make(
            abi.Library,
            package=package.name.encode(),
            isa=ISA.encode(),
            kernel_count=len(table),
            kernels=table,
        )
        package.module.extend(library, origin)
        _alive.append(library)
        _kernels[package.module.handle, origin] = kernels


class BoxedCall:
    """One valid call of any op, as a fallback sees it.

    `op` is "package.Op". `inputs`, `outputs` and `attrs` are dicts by name. `run()` runs the
    kernel, if `has_kernel`; a fallback that does not call it must fill the outputs itself.
    """

    def __init__(self, op: str, tensors: _Tensors, pointer: Any) -> None:
        self.op, self.has_kernel = op, bool(pointer.contents.kernel)
        self.inputs, self.outputs, self.attrs = tensors.inputs, tensors.outputs, tensors.attrs
        self._tensors, self._pointer = tensors, pointer

    def run(self) -> None:
        self._tensors.check_open()
        if self._pointer.contents.proceed(self._pointer):
            raise _Recorded


@contextmanager
def fallback(handler: Callable[[BoxedCall], None], arrays: Arrays) -> Iterator[None]:
    inside = threading.local()

    def boxed(pointer: Any, _: Any) -> int:
        call = pointer.contents
        found = op_of_function(call.function)
        if found is None or getattr(inside, "busy", False):  # the handler's own calls pass by
            return int(call.proceed(pointer))
        name, op = found
        inside.busy = True
        try:
            return _run(
                call.context, op, arrays, lambda tensors: handler(BoxedCall(name, tensors, pointer))
            )
        finally:
            inside.busy = False

    callback = abi.Fallback(boxed)
    with _lock:
        _alive.append(callback)
        _fallbacks.append(callback)
        runtime().opweld_set_fallback(callback, None)
    try:
        yield
    finally:
        with _lock:
            _fallbacks.remove(callback)
            runtime().opweld_set_fallback(_fallbacks[-1] if _fallbacks else None, None)
