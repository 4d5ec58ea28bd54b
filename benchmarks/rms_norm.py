"""Times opweld.ops.rms_norm against a copy and against torch.nn.functional.rms_norm.

All three allocate their result. Each is compared in its own host: NumPy's copy, which runs on one
thread, with opweld on arrays, and torch's op with opweld on tensors.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

from timing import interleaved, machine, report

THREADS = (1, 2)
# glibc maps a result of 64 MiB afresh in every call, so its time includes the page faults.
IN_CACHE, BEYOND_CACHE = 1 << 18, 1 << 26  # bytes
CASES = (
    ("float32", IN_CACHE, 4096),
    ("bfloat16", IN_CACHE, 4096),
    ("float32", BEYOND_CACHE, 128),
    ("float32", BEYOND_CACHE, 4096),
    ("float16", BEYOND_CACHE, 4096),
    ("bfloat16", BEYOND_CACHE, 128),
    ("bfloat16", BEYOND_CACHE, 4096),
    ("float64", BEYOND_CACHE, 4096),
)
TORCH_CASES = (*CASES[:2], ("float32", 1 << 24, 4096), ("bfloat16", 1 << 24, 4096))
COPY = 1.5  # times a copy's time, beyond the cache


def label(dtype: str, size: int, width: int) -> str:
    return f"  {dtype}, {f'{size >> 20} MiB' if size >> 20 else f'{size >> 10} KiB'}, width {width}"


def against_a_copy() -> None:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    import numpy as np

    from opweld.ops import rms_norm

    values = np.random.default_rng(0).standard_normal(BEYOND_CACHE // 2, dtype=np.float32)
    for dtype, size, width in CASES:
        x = values[: size // np.dtype(dtype).itemsize].astype(dtype).reshape(-1, width)
        times = interleaved({"ours": partial(rms_norm, x, x[0]), "copy": x.copy}, 11, 0.01)
        target = COPY if size == BEYOND_CACHE else None
        report(label(dtype, size, width), times["ours"], "x.copy()", times["copy"], target)


def against_torch(threads: int) -> None:
    import torch

    from opweld.ops import rms_norm

    def peer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    def train(norm: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor) -> None:
        torch.autograd.grad(norm(x, weight), (x, weight), x.detach())

    def compare(what: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
        times = interleaved({"ours": ours, "torch": theirs}, 3, 0.01)
        report(what, times["ours"], "torch", times["torch"])

    torch.set_num_threads(threads)
    for dtype, size, width in TORCH_CASES:
        kind = getattr(torch, dtype)
        x = torch.randn(size // kind.itemsize // width, width, dtype=kind)
        args = x, x[0].clone()
        torch.testing.assert_close(rms_norm(x[:4], args[1]), peer(x[:4], args[1]))
        compare(label(dtype, size, width), partial(rms_norm, *args), partial(peer, *args))
        if size > IN_CACHE:
            args = tuple(arg.requires_grad_() for arg in args)
            compare(
                "    with backward", partial(train, rms_norm, *args), partial(train, peer, *args)
            )


def main() -> None:
    print(machine())
    for threads in THREADS:
        print(f"Threads: {threads}", flush=True)
        # opweld reads its thread count once in a process.
        env = {**os.environ, "OPWELD_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run([sys.executable, __file__, str(threads)], env=env, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        against_a_copy()
        against_torch(int(sys.argv[1]))
    else:
        main()
