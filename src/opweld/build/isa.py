"""The instruction sets that kernels are built for. detail/isa.h tests the CPU for each."""

_AVX2 = ("-march=x86-64", "-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")

FLAGS = {
    "baseline": ("-march=x86-64",),
    "avx2": _AVX2,
    "avx512": (*_AVX2, *_AVX512),
    "neon": ("-march=armv8-a",),
}

# Best first. The last runs on every CPU of its kind.
BY_MACHINE = {"x86_64": ("avx512", "avx2", "baseline"), "aarch64": ("neon",)}
