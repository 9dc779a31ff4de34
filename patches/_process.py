"""The rows that change a setting of the whole process, and replace no function."""

import threading
from functools import partial

import torch

from torch_tenon import _device
from torch_tenon._C import device as _native_device
from torch_tenon._C import ops as _native_ops

from ._patch import Patch, Setting
from ._placement import _rank

# A driver that starts late is not asked, and its memory never counts as the host's.
_LATE = _native_device.awaits_start()
_NO_DRIVER = "" if _LATE or _device.is_available() else "with no usable driver"
_NOT_BORROWED = _NO_DRIVER or (
    "" if _native_device.host_addressable() else "to memory that is not the host's"
)


class _AutogradThreads:
    """torch keeps this switch for each thread, and no thread can reach another's."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._was_enabled = False
        # A program that has turned the threads on again keeps them, also after `disabled()`.
        self._overruled = False

    def turn_on(self) -> None:
        self._thread = threading.current_thread()
        self._was_enabled = torch.autograd.is_multithreading_enabled()
        if not self._overruled:
            torch.autograd.set_multithreading_enabled(False)

    def turn_off(self) -> None:
        if self._thread is threading.current_thread():
            self._overruled = torch.autograd.is_multithreading_enabled()
            torch.autograd.set_multithreading_enabled(self._was_enabled or self._overruled)

    def why_not_now(self) -> str:
        elsewhere = self._thread is not threading.current_thread() and self._thread.is_alive()
        return f"only the thread {self._thread.name} can undo it" if elsewhere else ""


_threads = _AutogradThreads()
_placement = _rank.Placement()

ROWS = (
    Patch(
        "autograd_threads",
        "On memory that the host can address, backward runs on the thread that imported Tenon. "
        "Autograd's device thread would gain nothing there, and would start a second team of "
        "OpenMP threads.",
        setting=Setting(
            "torch.autograd.set_multithreading_enabled",
            _threads.turn_on,
            _threads.turn_off,
            why_not_now=_threads.why_not_now,
            inapplicable=_NOT_BORROWED,
        ),
    ),
    Patch(
        "sigint",
        "A C handler in front of Python's lets Ctrl-C end a wait for the device on any thread, "
        "such as autograd's. Without it, Ctrl-C ends only the main thread's waits.",
        setting=Setting(
            "signal.SIGINT",
            partial(_native_device.watch_sigint, True),
            partial(_native_device.watch_sigint, False),
            inapplicable=_NO_DRIVER,
        ),
    ),
    Patch(
        "cpu_allocator",
        "A wrapper around torch's CPU allocator lets a CPU kernel that serves the device put its "
        "results straight into the device's memory. Without it they are copied. It cannot be "
        "undone, because a kernel on another thread may still hold memory from it.",
        setting=Setting(
            "c10::SetCPUAllocator",
            _native_ops.wrap_cpu_allocator,
            turn_off="it cannot be undone",
            inapplicable=_NOT_BORROWED,
        ),
    ),
    Patch(
        "placement",
        "torchrun gives each rank one thread, on any core. On memory that the host can address, "
        "the host's cores do the computing, so the ranks of a machine share them out, and each "
        "rank stays on one NUMA node if it can. Your own settings win.",
        setting=Setting(
            "torch.set_num_threads and os.sched_setaffinity",
            _placement.turn_on,
            _placement.turn_off,
            why_not_now=_placement.why_not_now,
            inapplicable=_NOT_BORROWED or _rank.why_inapplicable(),
            describe=_placement.describe,
        ),
    ),
)
