"""Runs test code on several ranks.

    def sums(rank, world):          # at the top level of a test module
        x = torch.ones(3, device="tenon")
        dist.all_reduce(x)
        return x.tolist()

    def test_sums():
        assert ranks.run(sums, world=3, driver="sim3") == [[3, 3, 3]] * 3

Ranks have a device each and a default "tenon" group. `run` reuses them from test to test, and
replaces them after any failure. A test that breaks its ranks on purpose makes its own `Ranks`.
Arguments and results are pickled, so their tensors must be on the CPU. Ranks are forked from a
server that has imported torch but not the plugin, which makes a start cheap.

A setting is a variable for the ranks, in whose value {} stands for the rank. TENON_TEST_RANK_ENV
gives more of them for a whole run, as in "NAME=rank-{} OTHER=1". None drops one of Tenon's.
"""

import atexit
import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import DRIVERS

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests.ranks", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)
_MOST_POOLS = 4
_pools = {}


def _serve(pipe, rank, world, folder, backend, group_timeout, settings):
    log = os.open(Path(folder, f"log{rank}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith("TENON_")]:
        del os.environ[name]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(world))
    os.environ.update({name: value.replace("{}", str(rank)) for name, value in settings.items()})
    dist.set_debug_level_from_env()
    torch.set_num_threads(1)
    importlib.import_module("torch_tenon")
    if backend is not None:
        torch.tenon.set_device(rank % torch.tenon.device_count())
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world,
            timeout=timedelta(seconds=group_timeout),
        )
    while True:
        try:
            call = pipe.recv_bytes()
        except EOFError:
            return
        try:
            body, args = pickle.loads(call)
            torch.manual_seed(0)
            reply = pickle.dumps((True, body(rank, world, *args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


def _settings_for(driver, settings):
    inherited = {name: value for name, value in os.environ.items() if name.startswith("TENON_")}
    extra = dict(each.split("=", 1) for each in os.environ.get("TENON_TEST_RANK_ENV", "").split())
    chosen = {**(DRIVERS[driver] if driver else inherited), **extra, **settings}
    return {name: value for name, value in chosen.items() if value is not None}


class Ranks:
    """`driver` is a key of DRIVERS, or None for this run's. With no `backend`, no group is made."""

    def __init__(self, world=2, driver=None, *, backend="tenon", group_timeout=120, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        settings = _settings_for(driver, settings)
        # With TENON_DRIVER set, importing torch would load the plugin into the server.
        with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
            multiprocessing.forkserver.ensure_running()
        for rank in range(world):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, rank, world, self._folder.name, backend, group_timeout, settings)
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self, body, *args):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((body, args)))

    def results(self, *, timeout=200, ignoring=()):
        """By rank. Fails the test if a rank raises, dies or hangs, unless it is being ignored."""
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in ignoring}
        results, deadline = [None] * len(self._pipes), time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                for rank in waiting.values():
                    os.kill(self.processes[rank].pid, signal.SIGUSR1)
                time.sleep(1)
                self._fail(f"ranks {sorted(waiting.values())} are still running after {timeout} s")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    returned, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self.processes[rank].join(5)
                    self._fail(f"rank {rank} ended with code {self.processes[rank].exitcode}")
                if not returned:
                    self._fail(f"rank {rank} raised\n{results[rank]}")
        return results

    def run(self, body, *args, **options):
        self.start(body, *args)
        return self.results(**options)

    def log(self, rank):
        """What the rank has printed."""
        path = Path(self._folder.name, f"log{rank}")
        return path.read_text(errors="replace") if path.exists() else ""

    def _fail(self, why):
        logs = [f"\n--- rank {rank}\n{self.log(rank)[-6000:]}" for rank in range(len(self._pipes))]
        pytest.fail(why + "".join(logs), pytrace=False)

    def close(self):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


def run(body, *args, world=2, driver=None, timeout=200, **settings):
    """Runs body(rank, world, *args) on every rank, and returns the results by rank."""
    key = (world, *sorted(_settings_for(driver, settings).items()))
    pool = _pools.pop(key, None) or Ranks(world, driver, **settings)
    try:
        results = pool.run(body, *args, timeout=timeout)
    except BaseException:
        pool.close()
        raise
    _pools[key] = pool
    if len(_pools) > _MOST_POOLS:
        _pools.pop(next(iter(_pools))).close()
    return results


@atexit.register
def _close_pools():
    while _pools:
        _pools.popitem()[1].close()
