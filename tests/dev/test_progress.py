"""What ./dev prints while it sets up and builds. A shell function plays Bazel's recorded output."""

import os
import pty
import re
import subprocess
import termios
from pathlib import Path

import pytest

from tests.support import once

pytestmark = once

ROOT = Path(__file__).parents[2]
UP_TO_DATE = """\
Starting local Bazel server and connecting to it...
Analyzing: target //python:site (42 packages loaded, 182 targets configured)
[0 / 1] [Prepa] BazelWorkspaceStatusAction stable-status.txt
[310 / 412] checking cached actions
INFO: Build completed successfully, 1 total action"""
COMPILING = (
    "[5 / 1,039] Compiling device/driver.cc; 0s local, disk-cache ... (3 actions, 2 running)"
)
LINKING = "[1,038 / 1,039] Linking python/_C.so; 1s local"


def shell(script, **options):
    """Runs the script after bazel/setup.sh, as ./dev does."""
    start = 'set -euo pipefail; root=$0; source "$root/bazel/setup.sh"\n'
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    environment = {**os.environ, "TERM": "xterm"}
    command = ["bash", "-c", start + script, ROOT]
    return subprocess.run(command, env=environment, text=True, timeout=240, **options)


def build(body, **options):
    return shell(f"bazel() {{ {body}; }}; quietly building bazel build; echo built", **options)


def until_shown(word, screen):
    """A command that waits for a report, since no sleep is long enough on a busy machine."""
    return f"timeout 60 sh -c 'until grep -q {word} {screen}; do sleep 0.1; done'"


def on_a_terminal(body, screen):
    """Builds with a terminal of 50 columns, which is copied to `screen`. Gives its lines."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 50))
    with (
        open(ours) as terminal,
        screen.open("w") as copy,
        subprocess.Popen("cat", stdin=terminal, stdout=copy),
        open(theirs),  # Closing it ends cat.
    ):
        done = build(body, stderr=theirs)
    first, *lines, last = screen.read_bytes().decode().split("\r\x1b[K")
    assert (done.returncode, done.stdout, first, last) == (0, "built\n", "", "")
    return lines


@pytest.fixture
def screen(tmp_path):
    return tmp_path / "screen"


def test_a_slow_build_with_nothing_to_do_is_silent():
    done = build(f"echo '{UP_TO_DATE}' >&2; sleep 2")
    assert (done.returncode, done.stdout, done.stderr) == (0, "built\n", "")


def test_a_pipe_gets_a_line_at_once_and_then_every_15_s(screen):
    with screen.open("w") as stderr:
        body = f"echo '{COMPILING}' >&2; echo '{LINKING}' >&2; {until_shown('Linking', screen)}"
        done = build(body, stderr=stderr)
    assert (done.returncode, done.stdout) == (0, "built\n")
    assert re.fullmatch(
        r"dev: building, \d s: \[5 / 1,039\] Compiling device/driver.cc\n"
        r"dev: building, [12]\d s: \[1,038 / 1,039\] Linking python/_C.so\n",
        screen.read_text(),
    )


def test_a_terminal_gets_one_line_that_fits_and_is_erased(screen):
    lines = on_a_terminal(
        f"echo '{COMPILING}'; {until_shown('Compiling', screen)}; "
        f"echo '{LINKING}'; {until_shown('Linking', screen)}",
        screen,
    )
    assert "Compiling" in lines[0]
    assert "Linking" in lines[-1]
    assert max(map(len, lines)) == 49


def test_a_line_that_arrives_in_parts_is_shown_whole():
    done = build(f"printf '{LINKING[:31]}'; sleep 2; echo '{LINKING[31:]}'")
    assert done.stderr.endswith(" s: [1,038 / 1,039] Linking python/_C.so\n")


def test_a_wait_for_another_build_is_shown():
    done = build("echo 'Another command (pid=7) is running. Waiting for it to complete...'")
    assert done.stderr.endswith(" s: waiting for another build\n")


def test_a_failure_is_shown_in_full():
    done = build(f"echo '{COMPILING}'; seq 5000; printf 'error: no end of line' >&2; return 3")
    assert (done.returncode, done.stdout) == (1, "")
    numbers = "".join(f"{n}\n" for n in range(1, 5001))
    assert done.stderr.endswith(
        f"{COMPILING}\n{numbers}error: no end of linedev: building failed\n"
    )


def test_an_installation_shows_that_it_is_working(screen):
    with screen.open("w") as stderr:
        done = shell(f"quietly installing {until_shown('working', screen)}", stderr=stderr)
    assert (done.returncode, done.stdout) == (0, "")
    assert re.fullmatch(r"dev: installing, \d s: working\n", screen.read_text())


def test_the_jvm_gives_no_warnings(tmp_path):
    """With --batch, as in a wheel's build, the JVM shares Bazel's stderr."""
    if shell('test -e "$(prefix_of bazel)/.complete"').returncode != 0:
        pytest.skip("needs the Bazel that ./dev installs")
    done = shell(
        'use_bazel_at "$(prefix_of bazel)/bin/bazel"; cd "$root"\n'
        f'"${{bazel_command[@]}}" --batch --output_base={tmp_path} version'
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Build label: 7." in done.stdout
