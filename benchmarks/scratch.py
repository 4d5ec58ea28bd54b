"""ctx.scratch against malloc and free, inside the same kernel. Prints Markdown."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from timing import duration, interleaved, machine

import opweld

# The name, the size, and how many blocks a call takes.
CASES = (("64 MiB", 2**26, 1), ("4 MiB", 2**22, 1), ("1 KiB", 2**10, 64))


def measure(threads: str) -> None:
    fill = partial(opweld.load(Path(__file__).parent / "peers/scratch").fill, np.zeros(1, "f4"))
    for name, size, count in CASES:
        times = interleaved({way: partial(fill, size, count, way) for way in ("pool", "malloc")})
        each = " | ".join(duration(time / count) for time in times.values())
        print(f"| {count} × {name} | {threads} | {each} | {times['malloc'] / times['pool']:.2f}× |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print(f"{machine()}\n\n| Blocks in a call | Threads | `scratch` | `malloc` | Speed-up |")
        print("|---|---|---|---|---|", flush=True)
        for threads in ("1", "2"):
            environment = {**os.environ, "OPWELD_NUM_THREADS": threads}
            subprocess.run([sys.executable, __file__, threads], env=environment, check=True)
