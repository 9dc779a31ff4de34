"""Published models, and the cost of an operator, in one process beside stock PyTorch."""

import argparse
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.report import Row, milliseconds
from benchmarks.sides import Job, Setup, race, running

# OpenMP's threads spin for 0.2 s after their work, which would fall into the next side's turn.
OPENMP_SPIN_SECONDS = 0.25


def alone(job: Job, *arguments: str, threads: int = 1) -> dict[str, Setup]:
    devices = {"stock": "cpu", "tenon": "tenon"}
    return {side: Setup(device, job, arguments, 1, threads) for side, device in devices.items()}


def models(options: argparse.Namespace) -> Iterator[Row]:
    for model in ("GPT-2", "BERT", "ResNet-18"):
        for threads in (1, 2):
            with running(alone(jobs.published_model, model, threads=threads)) as sides:
                for work, rounds in (("training", 3), ("inference", 5)):
                    times = race(sides, work, rounds, pause=OPENMP_SPIN_SECONDS * (threads > 1))
                    name = f"{model} {work}, {threads} thread{'s' * (threads > 1)}"
                    target = ">= 1.25" if (model, work) == ("ResNet-18", "training") else ">= 1"
                    yield Row(
                        name, times["stock"] / times["tenon"], target, milliseconds(times), True
                    )


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    with running(alone(jobs.tiny_add)) as sides:
        times = race(sides, "add", 15, calls=20)
    detail = ", ".join(f"{side} {seconds * 1e3:.2f} us" for side, seconds in times.items())
    yield Row(
        "One-element add: time over the CPU's", times["tenon"] / times["stock"], "<= 1.3", detail
    )
