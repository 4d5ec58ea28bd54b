"""The built-in ops. They come prebuilt, and are loaded when first named."""

from __future__ import annotations

import os
from typing import Any

from opweld.api.library import load as _load

__all__ = ["hadamard", "register", "rescale", "rms_norm", "softmax"]

_LIBRARY = os.path.join(os.path.dirname(__file__), "libopweld_ops.so")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"opweld.ops has no '{name}'; it has {', '.join(__all__)}")
    return globals().setdefault(name, getattr(_load(_LIBRARY), name))


def __dir__() -> list[str]:
    return __all__
