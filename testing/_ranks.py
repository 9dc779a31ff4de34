"""Replacements for the test cases that run a test on several ranks.

A rank that is a process leaves its use of the device in a file beside the rendezvous file, whose
name both sides know, so that the verdict on the test can count it.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import threading
import types
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tenon import _device
from torch_tenon._name import DEVICE

from . import _device_use

_Function = Callable[..., Any]
# Exit codes: an uncaught exception, and the signals of a crash.
_CRASHES = (1, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE)


@functools.cache
def _end_with_parent() -> None:
    """A worker that crashes, or is ended for a hang, would leave its ranks behind."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()


def _use_file(rendezvous: str, rank: int) -> Path:
    return Path(f"{rendezvous}.use{rank}")


@contextlib.contextmanager
def _as_rank(rendezvous: str, rank: int) -> Iterator[None]:
    _end_with_parent()
    started = _device_use.start()
    yield
    _use_file(rendezvous, rank).write_bytes(pickle.dumps(_device_use.finish(started)))


def _count_use(rendezvous: str, ranks: int) -> None:
    for rank in range(ranks):
        file = _use_file(rendezvous, rank)
        # A rank that failed has left no file, and one that was killed may have left a part.
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            _device_use.add(pickle.loads(file.read_bytes()))
        file.unlink(missing_ok=True)


def _kill(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def running_once(stock: _Function) -> _Function:
    def run_test(self: Any, *args: Any, **kwargs: Any) -> None:
        with _as_rank(self.file_name, self.rank):
            stock(self, *args, **kwargs)

    return run_test


def joining(stock: _Function) -> _Function:
    def _join_processes(self: Any, fn: Any) -> None:
        try:
            stock(self, fn)
        finally:
            _kill(self.processes)
            _count_use(self.file_name, len(self.processes))
        if fn in self.skip_return_code_checks or fn in self.special_return_code_checks:
            return
        # Stock looks only at the first rank. Some tests have another exit on purpose.
        for rank, process in enumerate(self.processes):
            if process.exitcode in _CRASHES:
                raise RuntimeError(f"rank {rank} ended with the exit code {process.exitcode}")

    return _join_processes


def running_many(stock: Any) -> Any:
    def _run_test_given_id(cls: Any, *args: Any, **kwargs: Any) -> None:
        with _as_rank(cls.rdvz_file, cls.rank):
            stock.__func__(cls, *args, **kwargs)

    return classmethod(_run_test_given_id)


def serving(stock: Any) -> Any:
    # It has stock's name, by which a spawned process finds it.
    def _worker_loop(cls: Any, rank: int, world_size: int, rdvz_file: str, *queues: Any) -> None:
        _end_with_parent()
        cls.rdvz_file = rdvz_file
        stock.__func__(cls, rank, world_size, rdvz_file, *queues)

    return classmethod(_worker_loop)


def waiting(stock: _Function) -> _Function:
    def _worker_run_main_wait(self: Any, fn: Any) -> Any:
        run = stock(self, fn)

        @functools.wraps(fn)
        def test(self: Any) -> None:
            if self.rank != self.MAIN_PROCESS_RANK:
                run()
                return
            cls = type(self)
            try:
                run()
            finally:
                _count_use(cls.rdvz_file, len(cls.processes))
                if cls.poison_pill:
                    _kill(cls.processes)
                    Path(cls.rdvz_file).unlink(missing_ok=True)
                    cls.poison_pill = cls._processes_spawned = False

        return types.MethodType(test, self)

    return _worker_run_main_wait


def on_the_device_only(stock: _Function) -> _Function:
    def setUp(self: Any) -> None:
        if (ranks := self.world_size) > _device.device_count():
            raise unittest.SkipTest(f"It needs {ranks} devices, and would run on the CPU.")
        stock(self)

    return setUp


def _wait_for_streams(data: Any) -> None:
    tensors = (each for each in tree_leaves(data) if isinstance(each, torch.Tensor))
    for device in {tensor.device for tensor in tensors if tensor.device.type == DEVICE}:
        _device.current_stream(device).synchronize()


def in_stream_order(stock: Any) -> type:
    """The threads' first rank moves the data of all, on its own stream."""

    class Collective(stock):  # type: ignore[misc]
        def __init__(self, world_size: int, collective: Any, *args: Any) -> None:
            def work(data: Any) -> None:
                collective.work(data)
                _wait_for_streams(data)

            super().__init__(world_size, types.SimpleNamespace(work=work), *args)

        def join(self, rank: int, data: Any) -> Any:
            _wait_for_streams(data)
            return super().join(rank, data)

    return Collective
