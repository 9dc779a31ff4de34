"""Kernels and handles with drivers and libraries that each test chooses."""

import shutil
import textwrap

import pytest

from tests import docs
from tests.inner_run import run_pytest
from tests.portable.opencl import OPENCL, needs_pocl
from tests.sdk.vendor import SIM, run, tenon
from tests.support import DRIVERS, child_environment, once, run_python

pytestmark = once
sweep = pytest.mark.sweep

PAGE = "custom-kernels.md"
SCALE, _, FILL = docs.blocks(PAGE, "python")


@needs_pocl
def test_opencl_takes_the_handles_and_waits_cover_its_work():
    code = """
        # Until this event is set, OpenCL holds back what the library has queued.
        context, status = c_void_p(), ctypes.c_int()
        memory = c_void_p(torch.tenon.buffer_of(x).memory)
        assert opencl.clGetMemObjectInfo(memory, 0x1106, c_size_t(8), byref(context), None) == 0
        opencl.clCreateUserEvent.restype = c_void_p
        gate = c_void_p(opencl.clCreateUserEvent(context, byref(status)))
        torch.tenon.synchronize()
        with torch.tenon.external_work("held") as queue:
            native = c_void_p(queue.native_stream)
            assert opencl.clEnqueueBarrierWithWaitList(native, 1, byref(gate), None) == 0
        stream = torch.tenon.current_stream()
        ended = stream.query(), stream.record_event().query()
        fill(x[4:], 9)
        assert opencl.clSetUserEventStatus(gate, 0) == 0
        assert ended == (False, False)
        assert x.tolist() == [0, 7, 7, 0, 9]
        assert queue.native_stream == getattr(stream, "native_handle", queue.native_stream)
    """
    run_python(FILL + textwrap.dedent(code), **DRIVERS["opencl"])


@sweep
@needs_pocl
def test_a_second_run_finds_the_kernel_on_disk(tmp_path):
    code = f"{SCALE}\nprint(torch_tenon._C.ops.portable_counts()['compiled'])"
    settings = {**DRIVERS["opencl"], "TENON_CACHE_DIR": str(tmp_path)}
    first, second = (int(run_python(code, **settings).stdout) for _ in range(2))
    assert first > second == 0


@sweep
@needs_pocl
def test_a_device_with_no_float64_runs_kernels_that_have_none():
    code = """
        import pytest
        kernel = torch.tenon.Kernel("TENON_KERNEL void k(TENON_GLOBAL float* out, double a) {}")
        with pytest.raises(NotImplementedError, match="k takes a double, and the device has no"):
            kernel(out, 1, groups=1)
    """
    run_python(SCALE + textwrap.dedent(code), **DRIVERS["opencl"], TENON_OPENCL_FLOAT64="0")


@sweep
@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
@pytest.mark.timeout(1200)
def test_the_compiler_of_the_template_runs_the_kernels(tmp_path):
    tenon("sdk", "new", "--compiler", "acme", cwd=tmp_path)
    run("cmake", "-B", "build", cwd=tmp_path / "acme")
    run("cmake", "--build", "build", cwd=tmp_path / "acme")
    driver = tmp_path / "acme/build/libtenon_acme.so"
    environment = child_environment(TENON_DRIVER=str(driver), TENON_CACHE_DIR=str(tmp_path))
    paths = ["tests/custom/test_kernels.py", "tests/device/test_sleep.py", "-k", "not holds_back"]
    inner = run_pytest(*paths, folder=docs.ROOT, environment=environment)
    inner.require_success()
    inner.require_only_skips([once.kwargs["reason"]])


# The chip's library is the driver's own copy, which checks every handle on sim.
LIBRARY = """
#include <dlfcn.h>

extern "C" TenonStatus acme_copy(TenonContext* context, const TenonLaunch* launch,
                                 const TenonBuffer* to, const TenonBuffer* from, uint64_t bytes) {
  void* entry = dlsym(dlopen(getenv("TENON_DRIVER"), RTLD_NOW), "tenon_driver");
  const TenonDriver* driver = reinterpret_cast<decltype(&tenon_driver)>(entry)();
  return driver->runtime->copy(context, launch, to, from, bytes);
}
"""


@sweep
@needs_pocl
@pytest.mark.skipif(not shutil.which("ninja"), reason="ninja is not installed")
@pytest.mark.timeout(1200)
def test_an_extension_in_cpp_needs_only_the_packages_headers(tmp_path):
    [example] = docs.blocks(PAGE, "cpp")
    (tmp_path / "mine.cpp").write_text(example + LIBRARY)
    code = f"""
        import os, pytest, torch, torch_tenon
        from torch.utils.cpp_extension import load

        load(
            "mine",
            ["{tmp_path}/mine.cpp"],
            extra_include_paths=torch.tenon.include_paths(),
            build_directory="{tmp_path}",
            is_python_module=False,
        )
        want = torch.randn(9, 7)
        with torch.tenon.Stream():
            x = want.to("tenon")
            torch.tenon._sleep(10**7)
            x.neg_()
            for view in (lambda x: x[3:], lambda x: x.T[1:], lambda x: x[:0]):
                assert torch.equal(torch.ops.mine.duplicate(view(x)).cpu(), view(-want))
        assert torch.tenon.buffer_of(x).device == int(os.getenv("TENON_VISIBLE_DEVICES", "0"))
        x.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="Was the storage freed"):
            torch.ops.mine.duplicate(x)
    """
    run_python(code, timeout=900, TENON_DRIVER=str(SIM), TENON_VISIBLE_DEVICES="1")
    run_python(code, TENON_DRIVER=str(OPENCL), TENON_OPENCL_BLAS="0")
