"""Interleaved timing, and the table that every benchmark prints."""

from __future__ import annotations

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def interleaved(
    peers: Mapping[str, Callable[[], object]], rounds: int = 21, seconds: float = 0.02
) -> dict[str, float]:
    """Median seconds per call. Each round times every peer, so drift hits them alike."""

    def batch(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in peers.items():
        call()
        counts[name] = max(1, int(seconds / batch(call, 3)))
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, call in peers.items():
            samples[name].append(batch(call, counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= s or s < 1e-3
    )
    return f"{seconds / size:.3g} {unit}"


def report(
    what: str, ours: float, peer_name: str, peer: float, at_most: float | None = None
) -> None:
    ratio = ours / peer
    verdict = (
        ""
        if at_most is None
        else f"  target ≤ {at_most:.3g}: {'met' if ratio <= at_most else 'MISSED'}"
    )
    print(
        f"{what:44} {duration(ours):>9}  {ratio:6.3f}× {peer_name} ({duration(peer)}){verdict}",
        flush=True,
    )


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, Python {platform.python_version()}"
