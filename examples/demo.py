"""`make demo`: builds an op from its spec, calls it, and times a built-in one."""

import time
from pathlib import Path

import numpy as np

import opweld

start = time.perf_counter()
lib = opweld.load(Path(__file__).parent / "rescale")
print(f"Loaded {lib} in {time.perf_counter() - start:.2f} s\n")

x = np.arange(4, dtype=np.float32)
print(f"lib.rescale({x}, scale=2.0, bias=1.0) = {lib.rescale(x, scale=2.0, bias=1.0)}")
try:
    lib.rescale(x, scale=0.0, mode="reciprocal")
except opweld.ValidationError as error:
    print(f"A bad call is refused: {error}\n")

# The activations of 8 sequences of 2,048 tokens, in a model 4,096 wide.
batch = np.random.default_rng(0).standard_normal((8, 2048, 4096), dtype=np.float32)
scale = batch.shape[-1] ** -0.5
twice = opweld.ops.hadamard(opweld.ops.hadamard(batch[0], scale), scale)
print(f"Hadamard transform of float32 {batch.shape}, {batch.nbytes >> 20} MiB")
print(f"  applied twice it gives the input back, to within {np.abs(twice - batch[0]).max():.1e}")

calls = {"opweld.ops.hadamard": lambda: opweld.ops.hadamard(batch, scale), "x.copy()": batch.copy}
best = dict.fromkeys(calls, float("inf"))
for _ in range(7):
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        best[name] = min(best[name], time.perf_counter() - start)
for name, seconds in best.items():
    speed, ratio = 2 * batch.nbytes / seconds / 1e9, seconds / best["x.copy()"]
    print(f"  {name:20} {seconds * 1e3:6.1f} ms  {speed:5.1f} GB/s  {ratio:.2f}× the copy's time")
print("  (the transform uses every core, and NumPy's copy uses one)")
