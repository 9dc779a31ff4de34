"""Run by test_driver.py, on the OpenCL driver. It prints the name of each case that passes."""

import concurrent.futures
import ctypes
import os
import signal
import threading
import time

import pytest
import torch

import torch_tenon  # noqa: F401

CL = ctypes.CDLL("libOpenCL.so.1")
CL.clCreateUserEvent.restype = ctypes.c_void_p
CL_QUEUE_CONTEXT = 0x1090


def held_stream():
    """A stream whose work waits, and a function that ends the wait with an OpenCL status."""
    stream = torch.tenon.Stream()
    queue, context = ctypes.c_void_p(stream.native_handle), ctypes.c_void_p()
    size = ctypes.c_size_t(ctypes.sizeof(context))
    assert CL.clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, size, ctypes.byref(context), None) == 0
    gate = ctypes.c_void_p(CL.clCreateUserEvent(context, None))
    assert CL.clEnqueueBarrierWithWaitList(queue, 1, ctypes.byref(gate), None) == 0
    return stream, lambda status: CL.clSetUserEventStatus(gate, status)


def clblast_serves_two_threads():
    def multiply(seed):
        generator = torch.Generator().manual_seed(seed)
        with torch.tenon.stream(torch.tenon.Stream()):
            for rows in range(1, 20):
                shapes = [(7,), (rows, 7), (rows, 5), (7, 5)]
                row, dense, x, weight = (
                    torch.randint(-9, 9, shape, generator=generator).float() for shape in shapes
                )
                for bias, beta in [(row, 1), (dense, 2), (dense * torch.nan, 0)]:
                    want = x @ weight.T + (beta * bias if beta else 0)
                    on_device = bias.to("tenon"), x.to("tenon"), weight.to("tenon").T
                    assert torch.equal(torch.addmm(*on_device, beta=beta).cpu(), want)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(multiply, range(2)))
    routes = {(row.route, row.portable) for row in torch.tenon.op_stats() if "addmm" in row.op}
    assert routes == {("driver", False)}


def a_held_stream_delays_only_its_own_waits():
    x, y = torch.zeros(4).to("tenon"), torch.ones(4).to("tenon")
    stream, release = held_stream()
    with torch.tenon.stream(stream):
        x.copy_(y)
    event = stream.record_event()
    assert not stream.query()
    assert not event.query()
    assert x.tolist() == [0] * 4

    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = time.thread_time()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        stream.synchronize()
    assert time.thread_time() - before < 0.3, "the wait spins"

    threading.Timer(0.01, release, (0,)).start()
    event.synchronize()
    assert x.tolist() == [1] * 4


def memory_is_counted():
    free, total = torch.tenon.mem_get_info()
    kept = torch.empty(64 << 20, dtype=torch.uint8, device="tenon:1")
    # Both are the one CPU.
    assert torch.tenon.mem_get_info(0)[0] == free - kept.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total, dtype=torch.uint8, device="tenon")


def a_failure_is_reported():
    """The last, since the failure persists."""
    x, y = torch.zeros(4).to("tenon"), torch.ones(4).to("tenon")
    stream, release = held_stream()
    with torch.tenon.stream(stream):
        x.copy_(y)
    event = stream.record_event()
    release(-5)
    for wait in (event.synchronize, stream.synchronize):
        with pytest.raises(RuntimeError, match=r"copy.* failed with OpenCL error -\d+"):
            wait()


for case in (
    clblast_serves_two_threads,
    a_held_stream_delays_only_its_own_waits,
    memory_is_counted,
    a_failure_is_reported,
):
    case()
    print(case.__name__)
