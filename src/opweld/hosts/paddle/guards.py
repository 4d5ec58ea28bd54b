"""Where Paddle would lose a write, an effect or part of a derivative, and say nothing."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import paddle
from paddle.base import core

from opweld.build.toolchain import PACKAGE
from opweld.hosts.paddle import native

_CREATE_GRAPH = 4  # among the arguments that paddle.grad passes on


@functools.cache
def install() -> None:
    # After a graph break, the bytecode tracer would follow a call into opweld's own code.
    core.eval_frame_skip_file_prefix((PACKAGE + os.sep, "<opweld "))
    core.call_vjp = functools.partial(_call_vjp, core.call_vjp)
    core.eager.run_partial_grad = functools.partial(_run_partial_grad, core.eager.run_partial_grad)


def _call_vjp(original: Any, op: Any, *args: Any) -> Any:
    """Paddle marks a custom op's gradients as constants, which makes their derivatives zero."""
    gradients = original(op, *args)
    if op.name().startswith("custom_op.opweld__"):
        for slot, stopped in zip(gradients, args[-1], strict=True):
            for value, is_stopped in zip(slot, stopped, strict=False):
                if value is not None and not is_stopped:
                    value.stop_gradient = False
                    if (source := value.get_defining_op()).name() == "builtin.split":
                        source.operand_source(0).stop_gradient = False
    return gradients


def _run_partial_grad(original: Any, *args: Any) -> Any:
    """Paddle records nothing of a custom op's second derivative, so a third would lack terms."""
    tell = native.adapter().opweld_paddle_set_recording
    before = tell(bool(args[_CREATE_GRAPH]))
    try:
        return original(*args)
    finally:
        tell(before)


def leave_bytecode_graph(reason: str) -> None:
    """Under to_static(full_graph=False), ends the graph here, so that the call runs eagerly."""
    tracer = sys.modules.get("paddle.jit.sot.infer_meta")
    if paddle.in_dynamic_mode() or tracer is None:
        return
    if paddle.static.default_main_program() is tracer.VariableCreator().main_program:
        from paddle.jit.sot.utils.exceptions import BreakGraphError, UnsupportedOperationBreak

        raise BreakGraphError(UnsupportedOperationBreak(reason_str=reason))
