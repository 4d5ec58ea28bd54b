"""The element types of tensors."""

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
ALL = ("bool", *INTEGERS, *FLOATS, *COMPLEX)
DIFFERENTIABLE = frozenset(FLOATS + COMPLEX)

# What people write out of habit. Used for suggestions only.
OTHER_SPELLINGS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "int": "int32",
    "long": "int64",
}


def accumulator(dtype: str) -> str:
    """The dtype to compute in, as `opweld::acc_t` has it."""
    return "float32" if dtype in FLOATS and dtype != "float64" else dtype
