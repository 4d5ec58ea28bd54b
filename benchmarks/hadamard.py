"""Times opweld.ops.hadamard on NumPy arrays against fht_cpu and against a copy.

All three allocate their result. The copy always runs on one thread.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from timing import duration, interleaved, machine

THREADS = (1, 2)
WIDTHS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
# Elements in the array. At the largest size the peer and the copy get fresh pages for every result,
# while opweld reuses the last one's.
SIZES = {"256 KiB": 1 << 16, "4 MiB": 1 << 20, "16 MiB": 1 << 22, "64 MiB": 1 << 24}
BEYOND_CACHE = "64 MiB"
HALVES = ("float16", "bfloat16")

EVERY_SHAPE, MEAN = 1.5, 2.0  # times as fast as fht_cpu
COPY, COPY_WIDTH = 1.5, 4096  # times a copy's time, beyond the cache and up to this width
ROUNDS, BATCH_SECONDS = 13, 0.006


def wait_for_idle_threads() -> None:
    """Both libraries leave threads spinning after a call, which would slow whatever runs next."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.001)
        if time.process_time() - used < 0.0003:
            return


def measure(threads: int) -> None:
    """Prints one line of JSON for each shape."""
    import fht_cpu
    import ml_dtypes
    import numpy as np

    from opweld.ops import hadamard

    for size, count in SIZES.items():
        values = np.random.default_rng(0).standard_normal(count, dtype=np.float32)
        halves = {
            "float16": values.astype(np.float16),
            "bfloat16": values.astype(ml_dtypes.bfloat16),
        }
        for width in WIDTHS:
            x = values.reshape(-1, width)
            ours = partial(hadamard, x)
            peer = partial(fht_cpu.fht, x, inplace=False, num_threads=threads)
            np.testing.assert_allclose(ours(), peer(), atol=1e-3)
            # Each side's threads are woken before it is timed, and asleep before the other runs.
            calls: dict[str, Callable[[], object]] = {
                "waking opweld": ours,
                "opweld": ours,
                **{name: partial(hadamard, h.reshape(x.shape)) for name, h in halves.items()},
                "after opweld": wait_for_idle_threads,
                "waking fht_cpu": peer,
                "fht_cpu": peer,
                "after fht_cpu": wait_for_idle_threads,
                "copy": x.copy,
            }
            times = interleaved(calls, ROUNDS, BATCH_SECONDS)
            print(json.dumps({"size": size, "width": width, **times}), flush=True)


def verdict(what: str, value: float, target: str, met: bool) -> None:
    print(f"{what:58} {value:5.2f}×  target {target}: {'met' if met else 'MISSED'}")


def main() -> None:
    print(machine())
    print("The speed-up is over fht_cpu. Half types have as many elements as float32.")
    print("threads  float32   width    opweld   fht_cpu  speed-up  ÷ copy  f16 ÷ f32  bf16 ÷ f32")
    rows = []
    for threads in THREADS:
        # opweld reads its thread count once in a process.
        env = {**os.environ, "OPWELD_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, __file__, str(threads)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
            for row in map(json.loads, child.stdout or ()):
                rows.append(row)
                ours = row["opweld"]
                print(
                    f"{threads:7} {row['size']:>8} {row['width']:7} {duration(ours):>9} "
                    f"{duration(row['fht_cpu']):>9} {row['fht_cpu'] / ours:9.2f} "
                    f"{ours / row['copy']:7.2f} {row['float16'] / ours:10.2f} "
                    f"{row['bfloat16'] / ours:11.2f}",
                    flush=True,
                )
        if child.returncode:
            sys.exit(child.returncode)

    gains = [row["fht_cpu"] / row["opweld"] for row in rows]
    least, mean = min(gains), statistics.geometric_mean(gains)
    verdict("least speed-up", least, f"≥ {EVERY_SHAPE}", least >= EVERY_SHAPE)
    verdict("geometric mean of the speed-ups", mean, f"≥ {MEAN}", mean >= MEAN)
    large = [row for row in rows if row["size"] == BEYOND_CACHE and row["width"] <= COPY_WIDTH]
    most = max(row["opweld"] / row["copy"] for row in large)
    what = f"most time against a copy, {BEYOND_CACHE}, widths to {COPY_WIDTH}"
    verdict(what, most, f"≤ {COPY}", most <= COPY)
    for name in HALVES:
        ratios = [row[name] / row["opweld"] for row in rows]
        what = f"most time of {name} against float32 (mean {statistics.geometric_mean(ratios):.2f})"
        verdict(what, max(ratios), "≤ 1", max(ratios) <= 1)


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
