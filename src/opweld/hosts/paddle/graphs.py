"""Where Paddle's graphs would lose a write, an effect or a second derivative."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import paddle
from paddle.base import core

from opweld.build.toolchain import PACKAGE

# In eager mode their results share memory with their inputs, and in a graph they may not.
_VIEWS = (
    *("slice", "strided_slice", "index_select_strided", "as_strided", "diagonal", "tensor_unfold"),
    *("reshape", "flatten", "squeeze", "unsqueeze", "transpose", "view_shape", "view_dtype"),
    *("split", "expand", "real", "imag", "as_real", "as_complex"),
)


@functools.cache
def prepare() -> None:
    # After a graph break, the bytecode tracer would follow a call into opweld's own code.
    core.eval_frame_skip_file_prefix((PACKAGE + os.sep, "<opweld "))
    core.call_vjp = functools.partial(_call_vjp, core.call_vjp)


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


def would_be_copied(tensor: Any) -> bool:
    if isinstance(tensor, paddle.Tensor):
        return not tensor.is_contiguous()
    source = tensor.get_defining_op()
    return source is not None and source.name().partition(".")[2] in _VIEWS


def leave_bytecode_graph(reason: str) -> None:
    """Under to_static(full_graph=False), ends the graph here, so that the call runs eagerly."""
    tracer = sys.modules.get("paddle.jit.sot.infer_meta")
    if paddle.in_dynamic_mode() or tracer is None:
        return
    if paddle.static.default_main_program() is tracer.VariableCreator().main_program:
        from paddle.jit.sot.utils.exceptions import BreakGraphError, UnsupportedOperationBreak

        raise BreakGraphError(UnsupportedOperationBreak(reason_str=reason))
