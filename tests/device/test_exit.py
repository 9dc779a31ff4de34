"""Autograd's device thread can outlast backward(). A script that ends just then must not abort."""

import textwrap

import pytest

from tests.support import DRIVERS, once, run_python

pytestmark = once

PRELUDE = """
    import os, sys, threading, time, weakref
    import torch, torch_tenon

    torch.autograd.set_multithreading_enabled(True)
    weight = torch.ones(2, device="tenon:1", requires_grad=True)

    def dawdle(seconds):
        time.sleep(seconds)
        os.write(1, b"finished")
"""

# The failure of the branch on the CPU ends backward() while the device's thread is in a hook.
FAILS_DURING_A_HOOK = """
    began = threading.Event()

    def slow(grad):
        began.set()
        dawdle({seconds})

    def fail(grad):
        began.wait()
        raise ValueError

    on_cpu = torch.ones(2, requires_grad=True)
    on_cpu.register_hook(fail)
    weight.register_hook(slow)
    try:
        torch.autograd.backward([weight.sum(), on_cpu.sum()])
    except ValueError:
        pass
"""


def run(script, driver):
    return run_python(textwrap.dedent(PRELUDE) + textwrap.dedent(script), **DRIVERS[driver])


@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_exit_waits_for_the_thread_that_frees_the_last_pass(driver):
    script = """
        class Hook:  # A pass keeps its caller's hooks, and whichever thread is last frees them.
            def __call__(self, tensor):
                return tensor

            def __del__(self):
                if threading.get_native_id() != os.getpid():
                    dawdle(0.2)

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for _ in range(20000):
            loss, hook = weight.sum(), Hook()
            with torch.autograd.graph.saved_tensors_hooks(hook, hook):
                loss.backward()
            hook = weakref.ref(hook)
            if hook() is not None:
                break
        else:
            print("never last", end="")
    """
    done = run(script, driver)
    if done.stdout.endswith("never last"):
        pytest.skip("the scheduler never left the device's thread last")
    assert done.stdout.endswith("finished")
    assert done.stderr == ""


@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_exit_waits_for_the_rest_of_a_failed_pass(driver):
    done = run(FAILS_DURING_A_HOOK.format(seconds=0.2), driver)
    assert (done.stdout, done.stderr) == ("finished", "")


def test_exit_leaves_a_stuck_thread_behind():
    done = run(FAILS_DURING_A_HOOK.format(seconds=200), "sim3")
    assert (done.stdout, done.stderr) == ("", "")
