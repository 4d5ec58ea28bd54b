"""Times opweld.ops.rms_norm against a copy and against torch.nn.functional.rms_norm.

Each is compared in its own host: NumPy's copies, which run on one thread, with opweld on arrays,
and torch's op with opweld on tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from threads import copies, in_turns, print_header, print_row, rows_by_threads, serve, verdict
from timing import duration, machine

BEYOND_CACHE = 1 << 26  # bytes
CASES = (
    ("float32", 128),
    ("float32", 4096),
    ("float16", 4096),
    ("bfloat16", 128),
    ("bfloat16", 4096),
    ("float64", 4096),
)
TORCH_DTYPES, TORCH_SHAPE = ("float32", "bfloat16"), (1024, 4096)
COPY = 1.5  # times a copy's time, beyond the cache


def against_a_copy() -> Iterator[dict[str, Any]]:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    import numpy as np

    from opweld.ops import rms_norm

    values = np.random.default_rng(0).standard_normal(BEYOND_CACHE // 2, dtype=np.float32)
    for dtype, width in CASES:
        x = values[: BEYOND_CACHE // np.dtype(dtype).itemsize].astype(dtype).reshape(-1, width)
        times = in_turns([{"ours": partial(rms_norm, x, x[0])}], copies(x), 11)
        yield {"case": f"{dtype}, {width} wide", **times}


def against_torch(threads: int) -> Iterator[dict[str, Any]]:
    import torch

    from opweld.ops import rms_norm

    def peer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    def train(norm: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor) -> None:
        torch.autograd.grad(norm(x, weight), (x, weight), x.detach())

    torch.set_num_threads(threads)
    for dtype in TORCH_DTYPES:
        x = torch.randn(TORCH_SHAPE, dtype=getattr(torch, dtype))
        torch.testing.assert_close(rms_norm(x[:4], x[0]), peer(x[:4], x[0]))
        leaves = x.clone().requires_grad_(), x[0].clone().requires_grad_()
        calls = {}
        for name, norm in (("ours", rms_norm), ("torch", peer)):
            calls[name] = partial(norm, x, x[0])
            calls[f"{name}, backward"] = partial(train, norm, *leaves)
        yield {"case": dtype, **in_turns([], calls, 3)}


def measure(threads: int) -> Iterator[dict[str, Any]]:
    yield from against_a_copy()
    yield from against_torch(threads)


def main() -> None:
    print(machine())
    rows = list(rows_by_threads(__file__))
    large = [(threads, row) for threads, row in rows if "copy" in row]
    print_header("Threads", "64 MiB of", "Time", "÷ `copy`", "÷ `copyto`")
    for threads, row in large:
        ours = row["ours"]
        print_row(threads, row["case"], duration(ours), ours / row["copy"], ours / row["copyto"])
    print_header("Threads", f"{TORCH_SHAPE} of", "Speed-up over torch", "With the backward pass")
    for threads, row in (item for item in rows if "torch" in item[1]):
        gains = (row[f"torch{end}"] / row[f"ours{end}"] for end in ("", ", backward"))
        print_row(threads, row["case"], *gains)
    print()
    for name in ("copy", "copyto"):
        verdict(f"Most ÷ `{name}`", max(row["ours"] / row[name] for _, row in large), at_most=COPY)


if __name__ == "__main__":
    serve(measure) if sys.argv[1:] else main()
