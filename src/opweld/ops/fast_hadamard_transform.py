"""The functions of the package `fast_hadamard_transform`, so that its users change one import."""

from __future__ import annotations

import sys
from typing import Any

from opweld._errors import ValidationError
from opweld.ops import hadamard as _hadamard

__all__ = [
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
]


def hadamard_transform(x: Any, scale: float = 1.0) -> Any:
    """Multiplies each row by `scale` times Sylvester's matrix, padded to a power of two."""
    return _hadamard(x, scale)


def hadamard_transform_12N(x: Any, scale: float = 1.0) -> Any:
    """The same for rows of 12 times a power of two, padded to at least 48."""
    return _with_order(x, scale, 12)


def hadamard_transform_20N(x: Any, scale: float = 1.0) -> Any:
    """The same for rows of 20 times a power of two, padded to at least 80."""
    return _with_order(x, scale, 20)


def hadamard_transform_28N(x: Any, scale: float = 1.0) -> Any:
    """The same for rows of 28 times a power of two, padded to at least 112."""
    return _with_order(x, scale, 28)


def hadamard_transform_40N(x: Any, scale: float = 1.0) -> Any:
    """The same for rows of 40 times a power of two, padded to at least 160."""
    return _with_order(x, scale, 40)


def _with_order(x: Any, scale: float, order: int) -> Any:
    shape: Any = getattr(x, "shape", ())
    if len(shape) == 0 or not 0 < shape[-1] <= 2 * order:
        return _hadamard(x, scale, order)
    # `hadamard` pads a row to 4 * order only if it is wider than 2 * order.
    width, library = shape[-1], _library_of(x)
    join = getattr(library, "concat", None) or library.concatenate
    wider = join([x, *[library.zeros_like(x)] * (2 * order // width)], axis=-1)
    return _hadamard(wider, scale, order)[..., :width]


def _library_of(x: Any) -> Any:
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    # A user's subclass is in another module, so the search starts from the other end.
    for base in reversed(type(x).__mro__):
        library = sys.modules.get(base.__module__.partition(".")[0])
        if hasattr(library, "zeros_like"):
            return library
    raise ValidationError(f"x must be a tensor, got a value of type {type(x).__name__}")
