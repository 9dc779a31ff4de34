"""Signals, and a process that can start no more threads."""

import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.trouble import TRANSPORTS, WAITS, await_file, failure_of, ones, status, works
from tests.support import once

pytestmark = once


def signal_soon(number, sent, times=1):
    def send():
        for _ in range(times):
            time.sleep(0.25)
            os.kill(os.getpid(), number)
        time.sleep(0.25)
        sent.touch()

    threading.Thread(target=send).start()


def saves_on_sigterm(rank, world, folder):
    for later in (False, True):
        x, saved, sent = ones(4), ones(4), folder / str(later)
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_, saved=saved: dist.all_reduce(saved))
            signal_soon(signal.SIGTERM, sent)
        else:
            await_file(sent)
        dist.all_reduce(x, async_op=True).wait() if later else dist.all_reduce(x)
        dist.all_reduce(saved) if rank else await_file(sent)
        assert x.tolist() == saved.tolist() == [2] * 4


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_a_signal_handler_can_call_a_collective(driver, tmp_path):
    with ranks.Ranks(2, driver, group_timeout=30) as pair:
        pair.run(works)
        pair.run(saves_on_sigterm, tmp_path)


def exits_on_sigterm(rank, world, wait, sent):
    def handler(*_):
        dist.destroy_process_group()
        sys.exit(7)

    if rank == 1:
        await_file(sent)
        return dist.destroy_process_group()
    signal.signal(signal.SIGTERM, handler)
    signal_soon(signal.SIGTERM, sent)
    try:
        failure_of(WAITS[wait])
        await_file(sent)
    except SystemExit as ending:
        return ending.code


@pytest.mark.parametrize(
    ("driver", "wait"), [("host", "all_reduce"), ("host", "work"), ("sim1", "all_reduce")]
)
def test_a_signal_handler_can_destroy_the_group_and_exit(driver, wait, tmp_path):
    with ranks.Ranks(2, driver, group_timeout=30) as pair:
        pair.run(works)
        assert pair.run(exits_on_sigterm, wait, tmp_path / "sent")[0] == 7


def has_a_handler_of_its_own(rank, world, wait, sent):
    if rank == 1:
        return None
    handled = []
    signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    signal_soon(signal.SIGINT, sent, times=3)
    return failure_of(WAITS[wait]), bool(handled)


@pytest.mark.parametrize(
    ("driver", "wait"), [("host", "all_reduce"), ("host", "work"), ("sim1", "barrier")]
)
def test_a_second_ctrl_c_ends_a_collective_whatever_the_handler(driver, wait, tmp_path):
    with ranks.Ranks(2, driver, group_timeout=30) as pair:
        message, handled = pair.run(has_a_handler_of_its_own, wait, tmp_path / "sent")[0]
    assert "interrupted" in message
    assert handled


def goes_on_after_ctrl_c(rank, world):
    def reduce():
        time.sleep(0.2 * rank)
        dist.all_reduce(x := torch.ones(2))
        assert x.tolist() == [2, 2]

    inbox = torch.zeros(8, device="tenon")[::2]
    pending = dist.irecv(inbox, 1 - rank)
    with ThreadPoolExecutor(1) as saver:
        for _ in range(2):
            saver.submit(reduce).result()
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        saver.submit(reduce).result()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.3 * rank)
        dist.destroy_process_group(saver.submit(dist.new_group).result())
    dist.send(ones(4), 1 - rank)
    pending.wait()
    assert inbox.tolist() == [1] * 4


def test_a_ctrl_c_that_was_handled_fails_no_other_call():
    ranks.run(goes_on_after_ctrl_c, driver="host")


def has_no_room_for_a_thread(rank, world):
    x = ones(4)
    dist.all_reduce(x)
    if rank == 0:
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") * 1024 + (4 << 20), -1))
    time.sleep(rank)
    dist.all_reduce(x)
    assert x.tolist() == [4] * 4


def test_a_slow_collective_survives_the_limit_on_threads():
    with ranks.Ranks(2, "host") as pair:
        pair.run(has_no_room_for_a_thread)
