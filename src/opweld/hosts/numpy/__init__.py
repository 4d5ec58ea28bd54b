"""NumPy. adapter.cc takes plain calls straight to the core, and the rest come through here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opweld._errors import DispatchError
from opweld.core.binding import ERRORS
from opweld.core.package import LoadedPackage
from opweld.hosts.numpy import _adapter
from opweld.spec import dtypes

if TYPE_CHECKING:
    from opweld.spec import model as m


def register(package: LoadedPackage, *args: Any) -> None:
    """NumPy has no registry of ops."""


on_load = register


def caller(package: LoadedPackage, op: str) -> Callable[..., Any]:
    def normalise(*args: Any) -> tuple[Any, ...]:
        from opweld.hosts import arguments

        return tuple(arguments.normalise(package.name, package.ops[op], args, _plain_array))

    return _adapter.make_caller(package.module.function(op), normalise)


def _plain_array(declared: m.Tensor, label: str, value: Any) -> np.ndarray[Any, Any]:
    """An array that adapter.cc can describe. It is a copy only where no view would do."""
    from opweld.hosts.arguments import describe
    from opweld.spec.values import Refusal

    if not isinstance(value, np.ndarray | np.generic):
        raise Refusal(f"{label} must be a NumPy array, got {describe(value)}")
    if any(base.__name__ == "MaskedArray" for base in type(value).__mro__):
        raise Refusal(f"{label} is a masked array, and its mask would be ignored; use .filled()")
    array = np.asarray(value)
    if array.dtype.name not in dtypes.ALL:
        raise Refusal(f"{label} has dtype {array.dtype}, which opweld does not support")
    _adapter.learn_dtype(array.dtype.name, array.dtype.newbyteorder("="))
    fits = array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)
    if not declared.mutable:
        return array if fits else array.astype(array.dtype.newbyteorder("="), order="C")
    if isinstance(value, np.generic) or not array.flags.writeable:
        raise Refusal(f"{label} is written in place, but it is read-only")
    if not fits:
        raise Refusal(f"{label} is written in place, so it needs native byte order and alignment")
    return array


def _dtype_named(name: str) -> np.dtype[Any]:
    """For outputs. NumPy has bfloat16 only through ml_dtypes."""
    if name not in np.sctypeDict:
        try:
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise DispatchError(f"NumPy has no dtype {name}; install ml_dtypes") from None
    return np.dtype(name)


_adapter.configure(ERRORS, _dtype_named)
