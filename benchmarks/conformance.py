"""How long `opweld test` takes on the rescale example with NumPy alone. Prints Markdown."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESCALE = Path(__file__).resolve().parent.parent / "examples" / "rescale"
RUNS = 3


def seconds(cache):
    """By the clock, and of CPU in all of its processes."""
    command = [sys.executable, "-m", "opweld", "test", RESCALE, "--host", "numpy"]
    started, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(
        command, env={**os.environ, "OPWELD_CACHE_DIR": cache}, check=True, capture_output=True
    )
    return time.perf_counter() - started, sum(os.times()[2:4]) - used


def main():
    pairs = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((seconds(cache), seconds(cache)))
    print("| `opweld test examples/rescale --host numpy` | Clock | CPU |\n|---|---|---|")
    for what, runs in zip(
        ("With the build", "Already built"), zip(*pairs, strict=True), strict=True
    ):
        clock, cpu = map(statistics.median, zip(*runs, strict=True))
        print(f"| {what} | {clock:.1f} s | {cpu:.1f} s |")


if __name__ == "__main__":
    main()
