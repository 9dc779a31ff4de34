"""The command line: `python -m torch_tenon COMMAND`. A command loads the plugin if it needs it."""

import argparse
import importlib.util
import json
import os
import re
import runpy
import sys
import textwrap
from pathlib import Path

from torch_tenon import _doctor, _loader, _sdk
from torch_tenon._name import DEVICE


def _load() -> None:
    try:
        _loader.load()
    except ImportError as error:
        sys.exit(str(error))


def _run_doctor(args: argparse.Namespace) -> int:
    report = _doctor.examine()
    text = json.dumps(report, indent=2) if args.json else _doctor.render(report)
    # It quotes paths and settings, which may hold any bytes.
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    return 1 if report["faults"] else 0


def _list_patches(args: argparse.Namespace) -> int:
    _load()
    from torch_tenon import _doctor_checks

    for patch in _doctor_checks.settled_patches():
        print(f"{patch['name']}: {_doctor.state_of(patch)}")
        targets = textwrap.fill(" ".join(patch["targets"]), 98, break_long_words=False)
        print(textwrap.indent(targets, "  "))
        print(textwrap.indent(textwrap.fill(patch["reason"], 96, break_on_hyphens=False), "    "))
    return 0


def _operator_table(as_cuda: bool) -> str:
    from torch_tenon import _ops

    title = f"Operators of rank {os.environ['RANK']}" if "RANK" in os.environ else "Operators"
    rows = _ops.op_stats()
    if not rows:
        hint = "" if as_cuda else " If the script was written for CUDA, add --cuda."
        return f"{title}: none ran on the {DEVICE} device in this process.{hint}\n"
    width = max(len(row.op) for row in rows)
    lines = [f"{title}, costliest first:"]
    lines.append(f"{'operator':{width}}  route    {'calls':>9} {'staged bytes':>15} {'ms':>11}")
    lines += [
        f"{row.op:{width}}  {'portable' if row.portable else row.route:8} {row.calls:9,} "
        f"{row.staged_bytes:15,} {row.seconds * 1e3:11,.2f}"
        for row in rows
    ]
    return "\n".join(lines) + "\n"


def _require_program(command: str, args: argparse.Namespace) -> None:
    if not args.module and not os.path.isfile(args.script):
        sys.exit(f"python -m torch_tenon {command}: there is no script {args.script}")
    if args.module and importlib.util.find_spec(args.script.partition(".")[0]) is None:
        sys.exit(f"python -m torch_tenon {command}: there is no module {args.script}")


def _run_program(args: argparse.Namespace) -> None:
    sys.argv = [args.script, *args.arguments]
    if args.module:
        runpy.run_module(args.script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        # In place of the current folder, which `-m` put there.
        sys.path[0] = os.path.dirname(os.path.realpath(args.script))
    # A spawned process finds the script by this path, also after a change of folder.
    runpy.run_path(os.path.abspath(args.script), run_name="__main__")


def _map_cuda(command: str) -> None:
    from torch_tenon.patches._cuda_scripts import _start

    try:
        _start.turn_on()
    except RuntimeError as error:
        sys.exit(f"python -m torch_tenon {command}: {error}")
    # The script may be a launcher, whose ranks would otherwise find no CUDA and train on the CPU.
    os.environ.update({"TENON_DRIVER": _loader.chosen_driver(), _start.INHERITED: "1"})


def _run_cuda_script(args: argparse.Namespace) -> int:
    _require_program("run", args)
    _load()
    _map_cuda("run")
    _run_program(args)
    return 0


def _is_cuda_script(args: argparse.Namespace) -> bool:
    text = b"" if args.module else Path(args.script).read_bytes()
    return b"cuda" in text and not re.search(f"(?<![a-z]){DEVICE}(?![a-z])".encode(), text)


def _report_operators(args: argparse.Namespace) -> int:
    _require_program("ops", args)
    _load()
    as_cuda = _is_cuda_script(args) if args.cuda is None else args.cuda
    if as_cuda:
        _map_cuda("ops")
    try:
        _run_program(args)
    finally:
        # In one piece, since ranks share the terminal.
        print(_operator_table(as_cuda), end="", flush=True)
    return 0


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS").required = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_tenon")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check the installation, and say what is wrong")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.set_defaults(run=_run_doctor)

    patches = commands.add_parser("patches", help="list what Tenon changes in torch, and why")
    patches.set_defaults(run=_list_patches)

    ops = commands.add_parser("ops", help="run a script, and list how each operator ran")
    ops.add_argument(
        "--cuda",
        action=argparse.BooleanOptionalAction,
        help=f'run it as `run` does (default: if it has the word "cuda" and not "{DEVICE}")',
    )
    _add_program(ops)
    ops.set_defaults(run=_report_operators)

    run = commands.add_parser("run", help="run a script that was written for CUDA, unchanged")
    _add_program(run)
    run.set_defaults(run=_run_cuda_script)

    _sdk.add_commands(commands)
    return parser


if __name__ == "__main__":
    _arguments = _parser().parse_args()
    sys.exit(_arguments.run(_arguments))
