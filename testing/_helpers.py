"""The table's rows for the helpers that all of PyTorch's tests share.

The mapping of CUDA scripts does most of the work: the helpers hear from it that there is CUDA, and
so choose CUDA's tests, dtypes, tolerances and skips. These rows cover what it cannot.
"""

import contextlib
from collections.abc import Iterator

from torch_tenon import _device

from ._change import HELPERS, Change, constant


@contextlib.contextmanager
def _other_streams() -> Iterator[None]:
    """Makes a new stream current on each device."""
    before = [_device.current_stream(index) for index in range(_device.device_count())]

    def choose(streams: list[_device.Stream]) -> None:
        with _device.device(_device.current_device()):
            for stream in streams:
                _device.set_stream(stream)

    for stream in before:
        stream.synchronize()
    choose([_device.Stream(stream.device) for stream in before])
    try:
        yield
    finally:
        choose(before)


CHANGES = (
    Change(
        f"{HELPERS}.common_utils:CudaNonDefaultStream",
        constant(_other_streams),
        "CUDA's tests run on a stream other than the default, which torch sets by private calls.",
    ),
    Change(
        "torch._C:_cuda_clearCublasWorkspaces",
        constant(lambda: None),
        "The check for leaks calls it.",
        adds=True,
    ),
    *(
        Change(
            f"{HELPERS}.common_cuda:{name}",
            constant(True),
            "The device has the capability 0.0, for which the 16-bit dtypes would be left out.",
            optional=True,
        )
        for name in (*(f"SM{n}OrLater" for n in (53, 60, 70, 75, 80)), "PLATFORM_SUPPORTS_BF16")
    ),
    Change(
        "torch.cuda:has_magma",
        constant(True),
        "The tests of linear algebra would be skipped, although the device has every operator.",
    ),
)
