"""Each vendor's instruction for byte products gives LiteRT's integers. Plain C stands in for the instructions."""

import pytest

from tflite_gpu_ops.backends.opencl_fallback.device import ByteDot, open_device

from ..support.litert import check_against_litert
from ..support.networks import one_convolution
from ..support.vendors import GPUS

pytestmark = pytest.mark.opencl

INSTRUCTIONS = """
static int total(int4 a) { return a.x + a.y + a.z + a.w; }
#define DOT(a, b) total(convert_int4(a) * convert_int4(b))
#define dot_4x8packed_ss_int(a, b) DOT(as_char4(a), as_char4(b))
#define dot_4x8packed_us_int(a, b) DOT(as_uchar4(a), as_char4(b))
#define qcom_dot8_acc(a, b, sum) (DOT(as_char4(a), as_uchar4(b)) + (sum))
static __attribute__((overloadable)) int stand_in(char4 a, char4 b) { return DOT(a, b); }
static __attribute__((overloadable)) uint stand_in(uchar4 a, uchar4 b) { return DOT(a, b); }
#define arm_dot stand_in
"""


@pytest.fixture
def chosen(monkeypatch, limit):
    """The form that a device takes which lists these, and whose compiler has these instructions."""
    from tflite_gpu_ops.backends.opencl_fallback import compiler

    def choose(listed, instructions):
        read = compiler._read
        monkeypatch.setattr(compiler, "_read", lambda name: instructions * (name == "byte_dot") + read(name))
        limit(byte_dots=listed)
        return compiler.byte_dot_of(open_device(None), listed)

    compiler.byte_dot_of.cache_clear()
    yield choose
    compiler.byte_dot_of.cache_clear()


@pytest.mark.parametrize("form", [ByteDot.KHRONOS, ByteDot.ARM, ByteDot.QUALCOMM])
def test_a_listed_instruction_is_used(form, chosen):
    assert chosen((form,), INSTRUCTIONS) == form
    content = one_convolution("uint8", (3, 4), (8, 3, 3, 12))
    assert check_against_litert(content, "opencl", gpu_info=GPUS["mali"]) == ["opencl.convolution"]


@pytest.mark.parametrize("broken", ["DOT(as_char4(a), as_char4(b))", "not_declared"])
def test_one_that_is_wrong_or_does_not_build_is_passed_over(broken, chosen):
    instructions = INSTRUCTIONS.replace("DOT(as_uchar4(a), as_char4(b))", broken)
    assert chosen((ByteDot.KHRONOS, ByteDot.ARM), instructions) == ByteDot.ARM


def test_the_devices_own_instruction_works():
    from tflite_gpu_ops.backends.opencl_fallback.compiler import byte_dot_of

    listed = open_device(None).capacity.byte_dots
    assert byte_dot_of(open_device(None), listed) in (listed or [ByteDot.PLAIN])
