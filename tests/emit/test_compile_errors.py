"""A mistake in a kernel gives one error, at the user's line; a name never gives one."""

import numpy as np
import pytest
from support import EXAMPLES, need, write

import opweld

SPEC = (EXAMPLES / "rescale/rescale.op").read_text()
KERNEL = (EXAMPLES / "rescale/rescale.cc").read_text()
SIGNATURE = (
    "kernel rescale does not match op Rescale; it must be: void rescale(opweld::Context& ctx, "
    "opweld::In<T> x, opweld::Out<T> y, const demo::RescaleAttrs& attrs)"
)


@pytest.fixture(params=["g++", "clang++"])
def compiler(request, monkeypatch):
    monkeypatch.setenv("CXX", need(request.param))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("opweld::In<T> x, opweld::Out<T> y", "opweld::Out<T> y, opweld::In<T> x", 13, SIGNATURE),
        ("opweld::In<T> x,", "opweld::In<T> x, opweld::In<T> extra,", 13, SIGNATURE),
        ("opweld::In<T> x,", "opweld::In<float> x,", 13, SIGNATURE),
        ("CONTIGUOUS", "STRIDED", 13, "opweld::StridedIn<T> x"),
        ("float, double", "float, int", 13, "do not fit op Rescale, where T is float or double"),
        (", float, double", "", 13, "do not fit op Rescale"),
        ("(Rescale,", "(Rescal,", 13, "the ops are Rescale"),
        ("CONTIGUOUS", "DENSE", 13, "the layouts are CONTIGUOUS and STRIDED"),
        ("attrs.bias", "attrs.offset", 6, "offset"),
    ],
)
def test_one_readable_error(tmp_path, old, new, line, message):
    write(tmp_path, {"rescale.op": SPEC, "rescale.cc": KERNEL.replace(old, new)})
    with pytest.raises(opweld.BuildError) as failure:
        opweld.load(tmp_path)
    (error,) = (text for text in str(failure.value).splitlines() if " error: " in text)
    assert error.startswith(f"{tmp_path}/rescale.cc:{line}:")
    assert message in error


def test_a_missing_function_is_a_build_error(tmp_path):
    kernel = KERNEL.replace("template", "int nowhere();\ntemplate").replace("+ bias", "+ nowhere()")
    with pytest.raises(opweld.BuildError, match=r"undefined reference to .nowhere"):
        opweld.load(write(tmp_path, {"rescale.op": SPEC, "rescale.cc": kernel}))


def test_two_kernels_for_one_key(tmp_path):
    kernel = KERNEL + "OPWELD_KERNEL(Rescale, CPU, CONTIGUOUS, rescale, double);\n"
    with pytest.raises(opweld.BuildError, match=r"two kernels") as failure:
        opweld.load(write(tmp_path, {"rescale.op": SPEC, "rescale.cc": kernel}))
    assert "rescale.cc:13" in str(failure.value)
    assert "rescale.cc:14" in str(failure.value)


@pytest.mark.usefixtures("compiler")
def test_names_and_text_that_cpp_would_trip_over(tmp_path):
    words = """new default errno NULL EOF call rt Int Shape type out self values Attrs Layout T0 std
        opweld validate kOp input_x INT_MAX M_PI linux DoubleAttrs size_t printf FILE template"""
    names = words.split()
    spec = f"""
        /// ends with a backslash \\
        /// */ #error ")json" ??/
        op Double {{
          type typename : float32
          input this : tensor<typename>[auto, ...]
          output x : tensor[auto * int, ...]
          attr int : int = 1
          attr Mode : enum {{ class, None, and, NAN, int }} = NAN
          attr mode : enum {{ a }} = a
          attr text : string = "\\");\\n#error \\\\ %s \\u0000)json\\""
          {" ".join(f"attr {name} : int = 1" for name in names)}
          validator {{
            assert sum([{", ".join(names)}]) < 99, "%n\\"\\n"
            assert all(do > 0 for do in this.shape)
          }}
        }}"""
    kernel = """
        #include <cerrno>
        #include <cmath>
        #include <cstdio>
        #include "double.ops.h"
        void twice(opweld::Context&, opweld::In<float> x, opweld::Out<float> y,
                   const double_::DoubleAttrs& a) {
          y[0] = x[0] * a.errno_ * a.new_ + a.text.size() + (a.Mode == decltype(a.Mode)::NAN_);
        }
        OPWELD_KERNEL(Double, CPU, CONTIGUOUS, twice, float);"""
    lib = opweld.load(write(tmp_path, {"double.op": spec, "double.cc": kernel}))
    assert lib.double(np.ones(1, "f4"), errno=2, new=3).tolist() == [6 + 23 + 1]
    with pytest.raises(opweld.ValidationError, match=r'^double\.Double: %n"\n \(new=99, '):
        lib.double(np.ones(1, "f4"), new=99)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("spec", ["rescale.json", "minimal.op"])
def test_the_example_specs_take_a_kernel_named_as_their_package(tmp_path, spec):
    package = spec.partition(".")[0]
    kernel = KERNEL.replace("demo", package).replace(
        f"{package}::RescaleAttrs::Mode::reciprocal", '"reciprocal"'
    )
    write(tmp_path, {spec: (EXAMPLES / "specs" / spec).read_text(), "kernel.cc": kernel})
    assert opweld.load(tmp_path).rescale(np.ones(1), 4.0, mode="reciprocal").tolist() == [0.25]
