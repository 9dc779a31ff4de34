"""Allocating beside a stream that never finishes, as one that waits for a late peer."""

from pathlib import Path

import torch_tenon
from tests.python.conftest import build_library  # noqa: F401
from tests.support import once, run_python

pytestmark = once

SIM = Path(torch_tenon.__file__).parent / "drivers/libtenon_sim.so"

COUNTING_DRIVER = """
    #include <dlfcn.h>

    _Atomic long polls;
    static const TenonDriver* sim;

    static TenonStatus Wait(TenonContext* context, TenonEvent* event, int64_t timeout_ns) {
      ++polls;
      return sim->runtime->event_wait(context, event, timeout_ns);
    }

    const TenonDriver* tenon_driver(void) {
      static TenonDriver driver;
      static TenonRuntime runtime;
      sim = ((const TenonDriver* (*)(void))dlsym(dlopen(SIM, RTLD_NOW), "tenon_driver"))();
      driver = *sim;
      runtime = *sim->runtime;
      runtime.event_wait = Wait;
      driver.runtime = &runtime;
      return &driver;
    }
"""


def test_freed_blocks_cost_linear_work_and_no_allocation_waits_for_ever(build_library):  # noqa: F811
    code = """
        import ctypes, os, torch, torch_tenon

        polls = ctypes.c_long.in_dll(ctypes.CDLL(os.environ["TENON_DRIVER"]), "polls")
        target, stuck = torch.empty(1, device="tenon"), torch.tenon.Stream(priority=-3)
        with stuck:
            for _ in range(2000):
                target.copy_(torch.empty(1).pin_memory(), non_blocking=True)
        for _ in range(2000):
            torch.empty(1, device="tenon").record_stream(stuck)
        assert torch.tenon.memory_stats()["active.all.current"] == 2001
        assert polls.value < 5 * 4000, polls.value

        # The cache reaches its bound, gives the stream up once, and then grows.
        for _ in range(100):
            torch.empty(1 << 20, device="tenon").record_stream(stuck)
        assert torch.tenon.memory_reserved() > 400 << 20
        os._exit(0)
    """
    driver = build_library("counting", COUNTING_DRIVER, f'-DSIM="{SIM}"', "-ldl")
    run_python(code, TENON_DRIVER=str(driver), TENON_SIM_SLOW_PRIORITY_MS="3600000")
