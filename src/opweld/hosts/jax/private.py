"""All that opweld takes from JAX's private modules."""

from __future__ import annotations

from typing import Any

import jax

from opweld._errors import DispatchError

_OLDEST = (0, 10)

try:
    if jax.__version_info__ < _OLDEST:
        raise ImportError("it is too old")
    from jax._src import dispatch
    from jax._src.export import _export
    from jax._src.ffi import _FfiEffect
    from jax._src.interpreters import mlir

    _NEED_DEVICES = dispatch.prim_requires_devices_during_lowering
    _STABLE_TARGETS = _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE
    evaluate_sizes = mlir.eval_dynamic_shape_as_ivals
except (ImportError, AttributeError) as error:
    raise DispatchError(
        f"opweld does not work with JAX {jax.__version__} ({error}); it is tested with 0.10"
    ) from None

SIDE_EFFECT = _FfiEffect


def lower_with_devices(primitive: Any) -> None:
    """custom_partitioning needs the devices, which JAX leaves out unless a primitive asks."""
    _NEED_DEVICES.add(primitive)


def allow_export(target: str) -> None:
    """jax.export refuses calls that make no promise to stay readable. Ours carry their version."""
    _STABLE_TARGETS.add(target)
