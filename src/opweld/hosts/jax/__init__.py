"""JAX. Every op is one primitive, which lowers to an XLA FFI call that handler.cc serves."""

from __future__ import annotations

from opweld.hosts.jax import autodiff, lowering, vmap
from opweld.hosts.jax.caller import callers, memory_of, normalise
from opweld.hosts.jax.registry import on_load, register

__all__ = ["callers", "memory_of", "normalise", "on_load", "register"]

for _rules in (lowering, autodiff, vmap):
    _rules.install()
