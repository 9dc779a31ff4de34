"""What a vendor does with the SDK that the package holds."""

import subprocess
import sys
import textwrap
from pathlib import Path

import torch_tenon
from tests.support import child_environment, run_python

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SDK = Path(torch_tenon.__file__).parent / "sdk"
SIM = Path(torch_tenon.__file__).parent / "drivers/libtenon_sim.so"
FROZEN = sorted((HERE / "frozen").iterdir())

# A process takes one driver. Forking once torch is in saves importing it for each.
_FORKING = """
    import os, signal, traceback
    import pytest, torch

    def fork(body):
        if pid := os.fork():
            return pid
        signal.alarm(100)
        try:
            body()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def join(*pids):
        endings = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        assert not any(endings), endings

    def load(alteration, **settings):
        os.environ.update(settings, TENON_DRIVER=os.environ["LIBRARY"], ALTERATION=alteration)
        import torch_tenon
"""


def run_forking(altered_driver, *parts):
    """Runs code that has `fork(body)`, `join(*pids)` and `load(alteration, **settings)`."""
    code = "".join(map(textwrap.dedent, (_FORKING, *parts)))
    return run_python(code, LIBRARY=str(altered_driver))


def run(*command, check=True, cwd=None, input=None, timeout=280, **settings):
    done = subprocess.run(
        [*map(str, command)],
        env=child_environment(**settings),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def tenon(*arguments, **options):
    return run(sys.executable, "-m", "torch_tenon", *arguments, **options)


def conformance(*arguments, **options):
    return run(SDK / "bin/tenon-conformance", *arguments, **options)


def verdicts(output):
    """For each check that the tool ran, "passed", "FAILED" or "absent"."""
    rows = [line.split()[:2] for line in output.splitlines() if line.strip()]
    return {row[1]: row[0] for row in rows if row[0] in ("passed", "FAILED", "absent")}


def compile_driver(path, *arguments, include=SDK / "include"):
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]
    run("cc", "-std=c11", "-shared", "-fPIC", *warnings, f"-I{include}", "-o", path, *arguments)
    return path
