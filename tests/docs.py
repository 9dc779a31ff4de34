"""Keeps the pages under docs/ true: runs their examples, and checks their generated parts."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import child_environment

ROOT = Path(__file__).parents[1]
_PROGRAMS = {
    "python": [sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
}


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def assert_current(page, name, text):
    """The page's generated part `name` is `text`. With UPDATE_DOCS=1, it is made so."""
    path = ROOT / "docs" / page
    before, start, rest = path.read_text().partition(f"<!-- generated: {name} -->\n")
    found, end, after = rest.partition("<!-- end generated -->")
    assert end, f"docs/{page} has no generated part called {name!r}"
    wanted = text.strip() + "\n"
    if os.environ.get("UPDATE_DOCS") == "1":
        path.write_text(before + start + wanted + end + after)
        return
    hint = f"docs/{page} is out of date. Run this test with UPDATE_DOCS=1 to rewrite it."
    assert found == wanted, hint


def run_command(line, folder, *, check=True, timeout=280, **settings):
    """Runs a line that starts with `python` or `torchrun`."""
    program, *arguments = shlex.split(line)
    if "--standalone" in arguments:
        arguments.insert(0, "--local-addr=127.0.0.1")
    command = [*_PROGRAMS[program], *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=child_environment(**settings), **pipes) as child:
        try:
            printed = child.communicate(timeout=timeout)
        finally:
            # Not a kill, after which torchrun's ranks would run on.
            child.terminate()
    done = subprocess.CompletedProcess(command, child.returncode, *printed)
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done
