"""Ends pairs of ranks in several ways, and checks their exit codes.

They must go through the whole of Python's shutdown, which `multiprocessing` skips.
"""

import gc
import importlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from tests.support import DRIVERS

# Each with the exit code of both ranks.
ENDINGS = {"destroy": 0, "plain": 0, "unwaited": 0, "unmatched": 0, "exception": 1, "failure": 0}


def rank_main(rank, driver, ending, store):
    signal.alarm(200)
    os.environ.update(DRIVERS[driver])
    importlib.import_module("torch_tenon")
    torch.tenon.set_device(rank)
    dist.init_process_group("tenon", f"file://{store}", rank=rank, world_size=2)
    tensors = [torch.ones(9, device="tenon"), torch.ones(18).to("tenon")[::2], torch.ones(9)]
    for x in tensors:
        dist.all_reduce(x)
    if ending == "destroy":
        dist.destroy_process_group()
        assert tensors[0].tolist() == [2] * 9
    elif ending == "unwaited":
        for x in tensors:
            dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] + 1)
    elif ending in ("unmatched", "exception"):
        for x in tensors:
            dist.irecv(x, 1) if rank == 0 else dist.all_reduce(x, async_op=True)
        if ending == "exception":
            raise RuntimeError("the script's own")
    elif ending == "failure" and rank == 0:
        try:
            dist.all_reduce(tensors[0])
            torch.tenon.synchronize()
        except RuntimeError:
            return
        sys.exit("rank 1 has gone, yet the collective returned")


def main(folder):
    wrong = []
    # Spares each child the collecting of all of torch.
    gc.freeze()
    for ending, code in ENDINGS.items():
        children, start = {}, time.monotonic()
        for driver in ("host", "sim1", "sim3"):
            for rank in range(2):
                if (child := os.fork()) == 0:
                    return rank_main(rank, driver, ending, f"{folder}/{ending}-{driver}")
                children[child] = f"{ending}: rank {rank} on {driver}"
        for child, name in children.items():
            if (got := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != code:
                wrong.append(f"{name} ended with {got} within {time.monotonic() - start:.0f} s")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main(sys.argv[1])
