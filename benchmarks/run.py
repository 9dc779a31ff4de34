"""Measures the drivers beside their peers. Run it on an idle machine with at least two cores."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import jobs, portable
from benchmarks.sides import Setup, race, running
from benchmarks.sizes import COLLECTIVE_BYTES, COLLECTIVES, ROUNDS, calls_in_a_turn

# What an expert would set, so that glibc keeps freed memory and does not fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# OpenMP's threads spin for 0.2 s after their work, which would fall into the next side's turn.
OPENMP_SPIN_SECONDS = 0.25


@dataclasses.dataclass
class Row:
    measure: str
    value: float
    target: str
    detail: str = ""
    charted: bool = False

    def met(self) -> bool:
        if not self.target:
            return True
        bound = float(self.target[3:])
        return self.value >= bound if self.target.startswith(">=") else self.value <= bound


def milliseconds(times: dict[str, float]) -> str:
    return ", ".join(f"{side} {seconds * 1e3:,.0f} ms" for side, seconds in times.items())


def training(size: jobs.Training) -> dict[str, Setup]:
    return {"stock": Setup("cpu", jobs.fsdp, (size,)), "tenon": Setup("tenon", jobs.fsdp, (size,))}


def errors(name: str, ours: list[float], stock: list[float], target: str) -> Iterator[Row]:
    """The first result is a gradient norm, since AdamW hides gradients' scale from the loss."""
    gradient, *losses = (abs(a / b - 1) for a, b in zip(ours, stock, strict=True))
    yield Row(f"{name}: relative error of the gradient norm", gradient, target)
    yield Row(
        f"{name}: largest relative error of the loss", torch.tensor(losses).max().item(), target
    )


def fsdp(options: argparse.Namespace) -> Iterator[Row]:
    setups = training(jobs.Training())
    setups["tuned"] = dataclasses.replace(setups["stock"], environment=KEEP_FREED_MEMORY)
    with running(setups) as sides:
        race(sides, "gradient norm", 1)
        times = race(sides, "step", 7, calls=2)
        ours, stock = sides["tenon"], sides["stock"]
        name = "FSDP step, float32"
        yield Row(name, times["stock"] / times["tenon"], ">= 1.5", milliseconds(times), True)
        yield Row(
            f"{name}, against tuned glibc", times["tuned"] / times["tenon"], ">= 1.4", "", True
        )
        peaks = f"stock {stock.peak_bytes >> 20} MiB, tenon {ours.peak_bytes >> 20} MiB"
        yield Row(f"{name}: peak memory", ours.peak_bytes / stock.peak_bytes, "<= 1.1", peaks)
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


def precisions(options: argparse.Namespace) -> Iterator[Row]:
    # Stock torch takes many seconds a layer where the processor has no 16-bit instructions.
    wide = jobs.Training(layers=1)
    for dtype in (torch.bfloat16, torch.float16):
        setups = training(dataclasses.replace(wide, dtype=dtype))
        with running({**setups, "float32": training(wide)["tenon"]}) as sides:
            name = f"FSDP step, {str(dtype).removeprefix('torch.')}"
            for side in sides.values():
                side.turn("gradient norm")
            times = race(sides, "step", 3)
            yield Row(name, times["stock"] / times["tenon"], ">= 1", milliseconds(times), True)
            yield from errors(name, sides["tenon"].results, sides["stock"].results, "<= 2e-2")
            times = race({side: sides[side] for side in ("tenon", "float32")}, "step", 9, calls=3)
            yield Row(f"{name}: time over float32's", times["tenon"] / times["float32"], "<= 1.15")


def collectives(options: argparse.Namespace) -> Iterator[Row]:
    setups = {"Gloo": Setup("cpu", jobs.collectives), "tenon": Setup("tenon", jobs.collectives)}
    with running(setups) as sides:
        times = {
            f"{name} {label}": race(sides, f"{name} {label}", ROUNDS, calls_in_a_turn(size))
            for label, size in COLLECTIVE_BYTES.items()
            for name in COLLECTIVES
        }
    tools = options.tools / "bin"
    launch = ["--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    mpi = subprocess.check_output(
        [tools / "mpiexec", *launch, tools / "python", "-m", "benchmarks.mpi_side"]
    )
    for case, seconds in json.loads(mpi).items():
        times[case]["Open MPI"] = seconds
    targets: dict[str, dict[str, float]] = {
        "Gloo": {"1 KiB": 20, "64 KiB": 10, "1 MiB": 5, "32 MiB": 3},
        "Open MPI": {"1 MiB": 0.9, "32 MiB": 0.9},
    }
    for peer, bounds in targets.items():
        for label, bound in bounds.items():
            cases = [times[f"{name} {label}"] for name in COLLECTIVES]
            detail = ", ".join(
                f"{name} {case[peer] * 1e6:,.0f} / {case['tenon'] * 1e6:,.0f} us"
                for name, case in zip(COLLECTIVES, cases, strict=True)
            )
            worst = min(case[peer] / case["tenon"] for case in cases)
            yield Row(
                f"Collectives, {label}, against {peer}",
                worst,
                f">= {bound}",
                detail,
                peer == "Gloo",
            )


def alone(job: Callable[..., jobs.Work], *arguments: str, threads: int = 1) -> dict[str, Setup]:
    devices = {"stock": "cpu", "tenon": "tenon"}
    return {side: Setup(device, job, arguments, 1, threads) for side, device in devices.items()}


def models(options: argparse.Namespace) -> Iterator[Row]:
    for model in ("GPT-2", "BERT", "ResNet-18"):
        for threads in (1, 2):
            with running(alone(jobs.published_model, model, threads=threads)) as sides:
                for work, rounds in (("training", 3), ("inference", 5)):
                    times = race(sides, work, rounds, pause=OPENMP_SPIN_SECONDS * (threads > 1))
                    name = f"{model} {work}, {threads} thread{'s' * (threads > 1)}"
                    yield Row(
                        name, times["stock"] / times["tenon"], ">= 1", milliseconds(times), True
                    )


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    with running(alone(jobs.tiny_add)) as sides:
        times = race(sides, "add", 15, calls=20)
    detail = ", ".join(f"{side} {seconds * 1e3:.2f} us" for side, seconds in times.items())
    yield Row(
        "One-element add: time over the CPU's", times["tenon"] / times["stock"], "<= 1.3", detail
    )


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


def opencl(options: argparse.Namespace) -> Iterator[Row]:
    def tenon(job: Callable[..., jobs.Work], *arguments: object, blas: bool = False) -> Setup:
        settings = {"TENON_DRIVER": "opencl", "TENON_STAGING": "error"}
        settings["TENON_OPENCL_BLAS"] = str(int(blas))
        return Setup("tenon", job, arguments, ranks=1, environment=settings)

    size = jobs.Training()
    on_opencl = {"DEV": "CL", "OPENCL_PATH": str(options.opencl)}
    setups = {
        "tinygrad": Setup(
            "cpu", portable.tinygrad_step, (size, options.tools), ranks=1, environment=on_opencl
        ),
        "portable": tenon(portable.tenon_step, size),
        "CLBlast": tenon(portable.tenon_step, size, blas=True),
    }
    with running(setups) as sides:
        race(sides, "step", 2)  # TinyJit replays from its third call on.
        times = race(sides, "step", 7)
        name = "Training step on OpenCL, against tinygrad"
        speed = {side: times["tinygrad"] / seconds for side, seconds in times.items()}
        yield Row(f"{name}: portable kernels", speed["portable"], ">= 1.5", milliseconds(times))
        yield Row(f"{name}: with CLBlast", speed["CLBlast"], "")
        pairs = zip(sides["portable"].results, sides["tinygrad"].results, strict=True)
        error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        yield Row(f"{name}: largest relative error of the loss", error, "<= 1e-3")
    with running({"tenon": tenon(portable.launches)}) as sides:
        race(sides, "launch", 25)
        seconds = statistics.median(sides["tenon"].results[1:])
        yield Row("A cached launch on OpenCL: the caller's time in us", seconds * 1e6, "<= 20")


SECTIONS = {
    each.__name__: each
    for each in (fsdp, precisions, collectives, models, overhead, scaling, opencl)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the speed-ups")
    parser.add_argument("--tools", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--opencl", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for unknown in set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown!r}; choose from {', '.join(SECTIONS)}")
    os.environ["TENON_DRIVER"] = ""  # The default driver, and no autoload on the stock side.
    rows = []
    print("| Measure | Result | Target | Detail |\n|---|---|---|---|")
    for section in options.sections or SECTIONS:
        for row in SECTIONS[section](options):
            rows.append(dataclasses.asdict(row))
            target = row.target + ("" if row.met() else ", missed")
            print(f"| {row.measure} | {row.value:.3g} | {target} | {row.detail} |", flush=True)
    if options.chart:
        draw = [options.tools / "bin/python", "-m", "benchmarks.chart", "/dev/stdin", options.chart]
        subprocess.run(draw, input=json.dumps(rows), text=True, check=True)


if __name__ == "__main__":
    main()
