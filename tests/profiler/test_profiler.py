"""torch.profiler, and DDP's timers."""

import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from tests import ranks
from tests.docs import blocks
from tests.support import once, put, ramp

pytestmark = once

ON_EACH = pytest.mark.parametrize("driver", ["host", "sim3"])
DELAY_MS = 200
# The host's and the device's clocks are read apart, and are converted with rounding.
SLACK_US = 500


def work_of(profiler):
    return [
        event
        for event in profiler.events()
        if event.device_type == DeviceType.PrivateUse1 and not event.is_user_annotation
    ]


def row(profiler, name):
    (found,) = (
        r for r in profiler.key_averages() if (r.key, r.device_type) == (name, DeviceType.CPU)
    )
    return found


def trace_of(profiler):
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return json.loads(Path(folder, "trace.json").read_text())["traceEvents"]


def operators(rank, world):
    x = put(ramp(64, 32))
    with profile(profile_memory=True) as profiler:
        product = x @ x.T
        for _ in range(3):
            x.sort()
        (x + x).sum().cpu()
        ramp(5).to("tenon")
        ramp(5).exp()
    for name, count in (("aten::mm", 1), ("aten::sort", 3), ("aten::add", 1), ("aten::sum", 1)):
        own = [event for event in work_of(profiler) if event.name.startswith(name)]
        assert len(own) == count
        total = sum(event.device_time_total for event in own)
        assert 0 < total <= row(profiler, name).device_time_total * 1.001
    assert row(profiler, "aten::exp").device_time_total == 0
    assert row(profiler, "aten::mm").device_memory_usage == product.nbytes
    assert {event.device_index for event in work_of(profiler)} == {rank}
    table = profiler.key_averages().table(sort_by="self_device_time_total")
    assert "Self TENON time total" in table
    assert "TENON Mem" in table
    return {event.name for event in work_of(profiler)}


@pytest.mark.parametrize(
    ("driver", "matmul", "sort"),
    [("host", "driver", "borrowed"), ("sim3", "driver", "staged"), ("sim1", "staged", "staged")],
)
def test_the_table_has_each_operators_time_route_and_memory(driver, matmul, sort):
    for names in ranks.run(operators, driver=driver):
        routes = {(name.split(" ")[0].split(".")[0], name.split(" ")[1]) for name in names}
        assert {("aten::mm", f"[{matmul}]"), ("aten::sort", f"[{sort}]")} <= routes
        assert {"Memcpy HtoD", "Memcpy DtoH"} <= names


def chrome_trace(rank, world):
    x, side = put(ramp(8, 8)), torch.tenon.Stream()
    other = ramp(8, 8).to(f"tenon:{1 - rank}")
    with profile(profile_memory=True) as profiler:
        with record_function("both"):
            x @ x
            x @ x
        with torch.tenon.stream(side):
            x @ x
        other @ other
    events = trace_of(profiler)
    kernels = [event for event in events if event.get("cat") == "kernel"]
    places = [(event["pid"], event["tid"]) for event in kernels]
    assert places == [(rank, 0), (rank, 0), (rank, side.stream_id), (1 - rank, 0)]
    calls = [event for event in events if event["name"] == "aten::mm"]
    calls = {event["args"]["External id"]: event for event in calls}
    arrows = {(event["ph"], event["id"]) for event in events if event.get("cat") == "ac2g"}
    for kernel in kernels:
        assert calls[kernel["args"]["External id"]]["ts"] <= kernel["ts"] + SLACK_US
        assert {(end, kernel["args"]["correlation"]) for end in "sf"} <= arrows
    (both,) = (event for event in events if event.get("cat") == "gpu_user_annotation")
    assert (both["name"], both["ts"]) == ("both", pytest.approx(kernels[0]["ts"], abs=0.01))
    assert both["ts"] + both["dur"] == pytest.approx(kernels[1]["ts"] + kernels[1]["dur"], abs=0.01)
    labels = {e["pid"]: e["args"]["labels"] for e in events if e["name"] == "process_labels"}
    assert (labels[0], labels[1]) == ("tenon:0", "tenon:1")
    memory = [event["args"] for event in events if event["name"] == "[memory]"]
    assert any(each["Device Id"] == rank and each["Bytes"] > 0 for each in memory)


@ON_EACH
def test_the_chrome_trace_has_a_track_for_each_stream(driver):
    ranks.run(chrome_trace, driver=driver)


def collectives(rank, world):
    x = put(ramp(4))
    everything = torch.empty(8, device="tenon")
    dist.all_reduce(x)
    with profile() as profiler:
        dist.barrier()
        started = time.monotonic()
        time.sleep(rank * DELAY_MS / 1000)
        arrived = time.monotonic()
        dist.all_reduce(x)
        dist.all_gather_into_tensor(everything, x, async_op=True).wait()
        # This one is composed on a thread of Tenon's own.
        dist.all_gather([torch.empty_like(x) for _ in range(world)], x, async_op=True).wait()
        (dist.recv if rank else dist.send)(x, 1 - rank)
        dist.all_reduce(ramp(4))
    found = [event for event in work_of(profiler) if event.name.endswith("[collective]")]
    message = "recv" if rank else "send"
    names = ["all_gather", "all_gather", "all_reduce", "barrier", message]
    assert sorted(event.name.split()[0] for event in found) == names
    for name in ("c10d::allreduce_", "c10d::_allgather_base_", "c10d::allgather_"):
        assert row(profiler, name).device_time_total > 0
    (waited,) = (event for event in found if event.name.startswith("all_reduce"))
    begin = profiler.profiler.kineto_results.trace_start_ns() / 1e9
    shift = time.time() - time.monotonic()
    return begin + waited.time_range.end / 1e6 - shift, arrived, started


@pytest.mark.parametrize("driver", ["host", "sim3", "sim1"])
def test_collectives_have_device_time_that_includes_the_wait_for_peers(driver):
    (ended, _, _), (_, late_arrival, started) = ranks.run(collectives, driver=driver)
    assert ended > (late_arrival + started) / 2


def slow_stream(rank, world):
    x, slow = put(ramp(4, 4)), torch.tenon.Stream(priority=-3)
    torch.tenon.synchronize()
    for make in (profile, lambda: torch.autograd.profiler.profile(use_device="tenon")):
        with make() as profiler, torch.tenon.stream(slow):
            x @ x
        assert row(profiler, "aten::mm").device_time_total >= DELAY_MS * 1000 * 0.99


def late_failure(rank, world):
    x = torch.empty(4, 4, device="tenon:1")
    with profile():
        x @ x
    with pytest.raises(RuntimeError, match="aten::mm"):
        torch.tenon.synchronize(1)


def test_times_are_the_devices_and_the_profiler_hides_no_failure():
    settings = {"TENON_SIM_SLOW_PRIORITY_MS": str(DELAY_MS), "TENON_SIM_FAULT": "kernel:1"}
    with ranks.Ranks(1, "sim3", backend=None, **settings) as process:
        process.run(late_failure)
        process.run(slow_stream)


def cycles(rank, world):
    x, counts = put(ramp(4, 4)), []
    plan = schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(
        schedule=plan, on_trace_ready=lambda p: counts.append(len(work_of(p)))
    ) as profiler:
        for step in range(8):
            for _ in range(step):
                x @ x
            profiler.step()
    assert counts == [2 + 3, 6 + 7]
    for activity, count in ((ProfilerActivity.CPU, 0), (ProfilerActivity.PrivateUse1, 1)):
        with profile(activities=[activity]) as profiler:
            x @ x
        assert len(work_of(profiler)) == count
    weight = x.clone().requires_grad_()
    with profile() as profiler:
        (x @ weight).sum().backward()
    assert row(profiler, "MmBackward0").device_time_total > 0


@ON_EACH
def test_schedules_activities_and_backward(driver):
    ranks.run(cycles, driver=driver)


def ddp(rank, world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to("tenon"))
    for _ in range(4):
        model(put(ramp(2, 8))).sum().backward()
    return model._get_ddp_logging_data()


@ON_EACH
def test_ddp_has_timers(driver):
    with ranks.Ranks(2, driver) as group:
        for rank, data in enumerate(group.run(ddp)):
            assert data["avg_forward_compute_time"] > 0
            assert data["avg_backward_comm_time"] > 0
            assert "Time stats" not in group.log(rank)


def example(rank, world, code):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        exec(code, {})
        assert os.path.getsize("trace.json") > 0
    return printed.getvalue()


@ON_EACH
def test_the_example_in_the_docs(driver):
    (code,) = blocks("profiler.md", "python")
    assert "[driver]" in ranks.run(example, code, driver=driver)[0]
