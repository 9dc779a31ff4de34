"""A training step under FSDP2 on two ranks, beside stock PyTorch's."""

import argparse
import dataclasses
import statistics
from collections.abc import Iterator

import torch

from benchmarks import jobs
from benchmarks.report import Row, errors, milliseconds
from benchmarks.sides import WITHOUT_SINGLE_COPY, Setup, once, race, running

# What an expert would set, so that glibc keeps freed memory and does not fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def training(size: jobs.Training) -> dict[str, Setup]:
    return {"stock": Setup("cpu", jobs.fsdp, (size,)), "tenon": Setup("tenon", jobs.fsdp, (size,))}


def fsdp(options: argparse.Namespace) -> Iterator[Row]:
    setups = training(jobs.Training())
    setups["tuned"] = dataclasses.replace(setups["stock"], environment=KEEP_FREED_MEMORY)
    setups["without single copy"] = dataclasses.replace(
        setups["tenon"], environment=WITHOUT_SINGLE_COPY
    )
    with running(setups) as sides:
        race(sides, "gradient norm", 1)
        times = race(sides, "step", 7, calls=2)
        ours, stock = sides["tenon"], sides["stock"]
        name = "FSDP step, float32"
        yield Row(name, times["stock"] / times["tenon"], ">= 1.7", milliseconds(times), True)
        yield Row(
            f"{name}, against tuned glibc", times["tuned"] / times["tenon"], ">= 1.4", "", True
        )
        yield Row(f"{name}, without single copy", times["stock"] / times["without single copy"], "")
        peaks = f"stock {stock.peak_bytes >> 20} MiB, tenon {ours.peak_bytes >> 20} MiB"
        yield Row(f"{name}: peak memory", ours.peak_bytes / stock.peak_bytes, "<= 0.81", peaks)
        yield from errors(name, ours.results[1:], stock.results[1:], "<= 1e-4")
        stock.turn("floor")
        floor = {"products alone": stock.results[-1]}
        yield Row(
            f"{name}: share of the floor",
            stock.results[-1] / times["tenon"],
            ">= 0.6",
            milliseconds(floor),
        )
        ours.turn("parts")
        parts = ours.results[-1]
        for part in sorted(parts, key=parts.get, reverse=True):
            yield Row(f"Share of a step: {part}", parts[part] / sum(parts.values()), "")


def sharding(options: argparse.Namespace) -> Iterator[Row]:
    """Both steps run in the same ranks, one after the other, so each pair meets the same noise."""
    ours = Setup("tenon", jobs.sharded_and_whole, (jobs.Training(),))
    variants = {
        "": (ours, "<= 1.15"),
        ", without single copy": (
            dataclasses.replace(ours, environment=WITHOUT_SINGLE_COPY),
            "<= 1.2",
        ),
        ", on stock": (dataclasses.replace(ours, device="cpu"), ""),
    }
    steps = ("sharded", "unsharded")
    for variant, (setup, target) in variants.items():
        with running({"side": setup}) as sides:
            pairs = [{step: sides["side"].turn(step) for step in steps} for _ in range(24)][3:]
        cost = statistics.median(pair["sharded"] / pair["unsharded"] for pair in pairs)
        times = {step: statistics.median(pair[step] for pair in pairs) for step in steps}
        name = f"FSDP step{variant}: time over the unsharded step's"
        yield Row(name, cost, target, milliseconds(times))


def compiled(options: argparse.Namespace) -> Iterator[Row]:
    with running(training(jobs.Training(compiled=True))) as sides:
        once(sides, "gradient norm")
        times = race(sides, "step", 7, calls=2)
    name = "Compiled FSDP step, against compiled stock"
    yield Row(name, times["stock"] / times["tenon"], ">= 1.8", milliseconds(times), True)
    yield from errors(name, sides["tenon"].results, sides["stock"].results, "<= 1e-4")


def precisions(options: argparse.Namespace) -> Iterator[Row]:
    # Stock torch takes many seconds a layer where the processor has no 16-bit instructions.
    wide = jobs.Training(layers=1)
    for dtype in (torch.bfloat16, torch.float16):
        setups = training(dataclasses.replace(wide, dtype=dtype))
        with running({**setups, "float32": training(wide)["tenon"]}) as sides:
            name = f"FSDP step, {str(dtype).removeprefix('torch.')}"
            once(sides, "gradient norm")
            times = race(sides, "step", 3)
            yield Row(name, times["stock"] / times["tenon"], ">= 1", milliseconds(times), True)
            yield from errors(name, sides["tenon"].results, sides["stock"].results, "<= 2e-2")
            times = race({side: sides[side] for side in ("tenon", "float32")}, "step", 9, calls=3)
            yield Row(f"{name}: time over float32's", times["tenon"] / times["float32"], "<= 1.15")


def scaling(options: argparse.Namespace) -> Iterator[Row]:
    def measure(size: jobs.Training) -> dict[str, dict[str, float]]:
        with running(training(size)) as sides:
            times = race(sides, "step", 5)
            return {"time": times, "memory": {n: side.peak_bytes for n, side in sides.items()}}

    base = jobs.Training(width=256, layers=4)
    small = measure(base)
    for grown, size in {
        "parameters": dataclasses.replace(base, width=576, layers=8),
        "tokens": dataclasses.replace(base, batch=5, length=512),
    }.items():
        for cost, large in measure(size).items():
            growth = {side: large[side] / small[cost][side] for side in large}
            detail = ", ".join(f"{side} {factor:.2f}x" for side, factor in growth.items())
            name = f"Ten times the {grown}: growth of {cost} over stock's"
            yield Row(name, growth["tenon"] / growth["stock"], "<= 1", detail)
