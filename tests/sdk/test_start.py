"""When a driver starts, and what a forked child can then do with it."""

from tests.sdk.vendor import run_forking
from tests.support import once

pytestmark = once

PRELUDE = """
    import ctypes, threading, time

    library = ctypes.CDLL(os.environ["LIBRARY"])
    starts, hold_start = (ctypes.c_int.in_dll(library, name) for name in ("starts", "hold_start"))

    def works():
        assert (torch.ones(3, device="tenon") * 2).tolist() == [2, 2, 2]

    def refused(cause):
        for use in (works, torch.tenon.init, torch.tenon.synchronize):
            with pytest.raises(RuntimeError, match=f"forked after {cause}.*'spawn'"):
                use()
        torch.manual_seed(1)
        torch.tenon.empty_cache()
        assert torch.ones(2).sum() == 2

    def loads_batches(**options):
        batches = torch.utils.data.DataLoader(
            range(4), 2, num_workers=1, multiprocessing_context="fork", **options
        )
        assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]
"""

# Each has a process of its own. They run at once, which hides the wait for the driver that hangs.
FORKS = """
    def before_and_after_a_late_start():
        load("starts_late", TENON_SIM_UNIFIED="1")
        loads_batches()
        join(fork(works))
        assert starts.value == 0 and not torch.tenon.is_initialized()
        assert torch.tenon.is_available() and torch.tenon.is_initialized()
        assert not torch.tenon.get_device_properties().host_addressable
        join(fork(lambda: refused("its parent started the sim driver")))
        loads_batches(pin_memory=True)
        works()
        assert starts.value == 1

    def during_a_late_start():
        load("starts_late")
        hold_start.value = 1
        # It releases the GIL before it counts the devices.
        starter = threading.Thread(target=torch.ones(1, requires_grad=True).sum().backward)
        starter.start()
        while starts.value == 0:
            time.sleep(0.001)
        join(fork(lambda: refused("its parent started the sim driver")))
        hold_start.value = 0
        works()
        starter.join()
        assert starts.value == 1

    def with_threads_that_are_lost():
        load("hangs_after_fork")
        join(fork(lambda: refused("its parent imported torch_tenon: the threads of the sim")))
        loads_batches()
        works()

    def with_threads_that_are_not_missed():
        load("survives_fork")
        join(fork(works))

    def with_a_late_start_that_fails():
        load("starts_late")
        os.environ["TENON_SIM_SEED"] = os.fsdecode(b"3\\xa0")
        assert not torch.tenon.is_available() and not torch.tenon.default_generators
        with pytest.raises(RuntimeError, match=r'not available: .*TENON_SIM_SEED .*"3\\\\xa0"'):
            works()
        assert starts.value == 1

    cases = [
        fork(with_threads_that_are_lost),
        fork(with_threads_that_are_not_missed),
        fork(before_and_after_a_late_start),
        fork(during_a_late_start),
        fork(with_a_late_start_that_fails),
    ]
"""

# Imports, seeds and the exit are no need.
NO_NEED = """
    import atexit
    atexit.register(lambda: print("starts:", starts.value))

    def seed():
        torch.manual_seed(-5)
        torch.tenon.manual_seed(7)

    def keeps_the_seeds():
        seeds = [each.initial_seed() for each in torch.tenon.default_generators]
        assert seeds == [7, 2**64 - 5]
        early = [torch.rand(5, device=f"tenon:{index}").tolist() for index in range(2)]
        seed()
        assert early == [torch.rand(5, device=f"tenon:{index}").tolist() for index in range(2)]

    load("starts_late", TENON_DEVICE_COUNT="2")
    seed()
    join(fork(keeps_the_seeds))
    import torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp
    import torch_tenon.patches
    torch_tenon.patches.apply("cuda_scripts")
    torch.tenon.empty_cache()
    torch.accelerator.empty_cache()
"""


def test_a_late_driver_starts_only_at_need_and_no_child_hangs(altered_driver):
    done = run_forking(altered_driver, PRELUDE, FORKS, NO_NEED, "join(*cases)")
    assert done.stdout == "starts: 0\n"
