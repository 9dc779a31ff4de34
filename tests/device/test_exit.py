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
    hooked = {hooked}
    hooked.register_hook(slow)
    try:
        torch.autograd.backward([hooked.sum(), on_cpu.sum()])
    except ValueError:
        del hooked
"""

# The hook's node queues this one, which the thread then drops without running it.
SLOW_TO_FREE = """
    class Payload:
        def __del__(self):
            dawdle(0.2)

    class Holder(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            ctx.payload = Payload()
            return tensor * 2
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
    done = run(FAILS_DURING_A_HOOK.format(hooked="weight", seconds=0.2), driver)
    assert (done.stdout, done.stderr) == ("finished", "")


@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_exit_waits_for_what_a_failed_pass_queues_late(driver):
    script = FAILS_DURING_A_HOOK.format(hooked="Holder.apply(weight).neg()", seconds=0.2)
    done = run(SLOW_TO_FREE + script, driver)
    assert (done.stdout, done.stderr) == ("finished" * 2, "")


def test_exit_waits_with_compiled_autograd_left_on():
    before = """
        from torch._dynamo import compiled_autograd

        def compiler(graph):
            os.write(1, b"compiled")
            return graph
    """
    after = """
        context = compiled_autograd._enable(compiler)
        context.__enter__()
    """
    script = FAILS_DURING_A_HOOK.format(hooked="weight", seconds=0.5)
    done = run("".join(map(textwrap.dedent, (before, script, after))), "sim3")
    assert done.stdout == "finished"


def test_exit_wakes_no_thread_of_an_unused_device():
    """A woken thread selects its index on every backend, which on CUDA makes a context."""
    script = """
        import atexit, contextlib, pathlib, time

        def find(name):
            while True:  # A thread names itself some time after it starts, and others may end.
                for task in pathlib.Path("/proc/self/task").iterdir():
                    with contextlib.suppress(OSError):
                        if (task / "comm").read_text().strip() == name:
                            return task
                time.sleep(0.05)

        def settled(task):
            before, now = None, [""]
            while now != before or "sleeping" not in now[0]:
                time.sleep(0.05)
                lines = (task / "status").read_text().splitlines()
                before, now = now, [x for x in lines if x.startswith(("State", "voluntary_ctxt"))]
            return now

        atexit.register(lambda: print(settled(unused) == asleep))  # Runs after Tenon's.
        import torch, torch_tenon

        torch.ones(2, device="tenon:1", requires_grad=True).sum().backward()
        unused = find("pt_autograd_0")
        asleep = settled(unused)
    """
    assert run_python(script, **DRIVERS["sim3"]).stdout == "True\n"


def test_exit_leaves_a_stuck_thread_behind():
    done = run(FAILS_DURING_A_HOOK.format(hooked="weight", seconds=200), "sim3")
    assert (done.stdout, done.stderr) == ("", "")


def test_forked_children_exit_with_all_their_threads_started():
    """Only some exits find a thread still starting, so there are many children and threads."""
    script = """
        import atexit, ctypes, os, sys

        # Runs after Tenon's, and keeps the GIL so that no thread catches up meanwhile.
        count = b"sort -u /proc/$PPID/task/*/comm | grep -c pt_autograd_"
        atexit.register(ctypes.PyDLL(None).system, count)
        import torch, torch_tenon

        torch.ones(2, device="tenon:1")
        for _ in range(12):
            if os.fork() == 0:
                sys.setswitchinterval(100)
                os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
                torch.ones(2, requires_grad=True).sum().backward()
                sys.exit()
            assert os.wait()[1] == 0
        os._exit(0)
    """
    done = run_python(script, TENON_DEVICE_COUNT="32", **DRIVERS["host"])
    assert done.stdout.split() == ["32"] * 12
