"""The FSDP step on two machines of two ranks, for which two network namespaces stand in."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.report import Row, errors, milliseconds
from benchmarks.sides import Setup, Side, once, race, running
from tools import namespaces

# As arguments of tc's token bucket. A wire with no limit costs only the processor's time.
WIRES = {"an unlimited wire": "", "1 Gbit/s": "rate 1gbit burst 256k latency 50ms"}


def _place(pair: list[namespaces.Machine], apart: bool, rank: int) -> None:
    pair[rank // 2].enter()
    if apart:  # With one rank on each machine, there is nothing for the driver to do.
        os.environ["TENON_MACHINE"] = str(rank)
        warnings.filterwarnings("ignore", "Gloo will serve")


def _mebibytes_a_step(side: Side, machine: namespaces.Machine) -> float:
    before = machine.bytes_sent()
    side.turn("step")
    return (machine.bytes_sent() - before) / (1 << 20)


def machines(options: argparse.Namespace) -> Iterator[Row]:
    if reason := namespaces.obstacle():
        print(f"The section on machines is left out. It {reason}", file=sys.stderr)
        return
    with namespaces.two_machines() as pair:

        def setup(device: str, apart: bool = False) -> Setup:
            place = functools.partial(_place, pair, apart)
            size, devices = jobs.Training(), {"TENON_DEVICE_COUNT": "4"}
            return Setup(device, jobs.fsdp, (size,), ranks=4, environment=devices, prepare=place)

        setups = {
            "stock": setup("cpu"),
            "Gloo alone": setup("tenon", True),
            "tenon": setup("tenon"),
        }
        with running(setups) as sides:
            name = "FSDP step on two machines"
            once(sides, "gradient norm")
            sent = {side: _mebibytes_a_step(each, pair[0]) for side, each in sides.items()}
            detail = ", ".join(f"{side} {size:.0f} MiB" for side, size in sent.items())
            share = sent["tenon"] / sent["Gloo alone"]
            yield Row(f"{name}: bytes sent over Gloo alone's", share, "<= 0.51", detail)
            for wire, limit in WIRES.items():
                for machine in pair if limit else ():
                    machine.run(f"tc qdisc replace dev {namespaces.INTERFACE} root tbf {limit}")
                times = race(sides, "step", 5)
                speed = times["Gloo alone"] / times["tenon"]
                yield Row(f"{name}, {wire}, against Gloo alone", speed, ">= 1", milliseconds(times))
            yield from errors(name, sides["tenon"].results, sides["stock"].results, "<= 1e-4")
