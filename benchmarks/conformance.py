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
    command = [sys.executable, "-m", "opweld", "test", RESCALE, "--host", "numpy"]
    started = time.perf_counter()
    subprocess.run(
        command, env={**os.environ, "OPWELD_CACHE_DIR": cache}, check=True, capture_output=True
    )
    return time.perf_counter() - started


def main():
    pairs = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((seconds(cache), seconds(cache)))
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    print("| `opweld test examples/rescale --host numpy` | Seconds |\n|---|---|")
    print(f"| With the build for every instruction set | {cold:.1f} |")
    print(f"| Already built | {warm:.1f} |")


if __name__ == "__main__":
    main()
