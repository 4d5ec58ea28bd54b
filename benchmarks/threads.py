"""What the kernel benchmarks share: a process for each thread count, and turns among pools."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from timing import interleaved

THREADS = (1, 2)
Calls = Mapping[str, Callable[[], object]]


def rows_by_threads(script: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Runs `script`, which calls `serve`, for each thread count: libraries read theirs once."""
    for threads in THREADS:
        counts = dict.fromkeys(("OPWELD_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        env = {**os.environ, **counts, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, script, str(threads)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                yield threads, json.loads(line)
        if child.returncode:
            sys.exit(child.returncode)


def serve(measure: Callable[[int], Iterable[dict[str, Any]]]) -> None:
    threads = int(sys.argv[1])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    for row in measure(threads):
        print(json.dumps(row), flush=True)


def in_turns(
    pools: Iterable[Calls], others: Calls, rounds: int, seconds: float = 0.005
) -> dict[str, float]:
    """`interleaved` for calls that are grouped by the pool of threads that they use, if any.

    A pool is woken before it is timed, and is asleep before the next runs.
    """
    calls = dict(others)
    for i, pool in enumerate(pools):
        calls |= {f"-wake {i}": next(iter(pool.values())), **pool, f"-rest {i}": _wait_until_idle}
    times = interleaved(calls, rounds, seconds)
    return {name: time for name, time in times.items() if not name.startswith("-")}


def _wait_until_idle() -> None:
    """Pools leave their threads spinning after a call, which would slow whatever runs next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.004)  # other threads' time is only counted at a tick of the scheduler
        if time.process_time() - used < 0.0005:
            return


def copies(x: Any) -> Calls:
    """From 32 MiB on, `copy` pays for fresh pages. `copyto` never does."""
    import numpy as np

    source = x.view(np.uint8)
    return {"copy": source.copy, "copyto": partial(np.copyto, source.copy(), source)}


def print_header(*names: str) -> None:
    print("\n|", " | ".join(names), "|\n" + "|---" * len(names) + "|")


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def verdict(what: str, value: float, at_least: float = 0, at_most: float = float("inf")) -> None:
    target = f"≥ {at_least}" if at_least else f"≤ {at_most}"
    met = "met" if at_least <= value <= at_most else "MISSED"
    print(f"- {what}: {value:.2f}× (target {target}: {met})")
