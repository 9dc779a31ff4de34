"""Installs Tenon with pip in new virtual environments, and uses it as a user and a vendor would.

It downloads several GB for each version of torch and compiles against it, so only the checkout's
version is part of CI. The isolation step needs a Python that is not conda's.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OLDEST = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["tenon"]["oldest-torch"]
# Between them, these also try each way of installing.
PLAN = ["checkout:wheel", f"{OLDEST}:source", "newest:git"]
_PACKAGES = (ROOT / "bazel/env/python.txt").read_text()
TEST_PACKAGES = [
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "expecttest"),
    *(
        f"{name}=={version}.*"
        for name, version in re.findall(r"(transformers|accelerate)=(.*)", _PACKAGES)
    ),
]
SMALL = ["--steps=10", "--log-every=1", "--width=64", "--layers=2", "--context=32", "--sample=8"]
INHERITED = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
MAPPED = """
import torch
x = torch.ones(256, 256, device="tenon")
assert (x @ x).sum().item() == 256**3
print(open("/proc/self/maps").read())
"""


class CheckFailedError(Exception):
    pass


def require(holds, otherwise):
    if not holds:
        raise CheckFailedError(otherwise)


def run(*command, **options):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, **output, **options)
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout[-20000:]}")
    return done.stdout


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]


class Environment:
    """Each step is a method, which returns what it found."""

    STEPS = ("install", "isolation", "resume", "vendor", "example", "tests")

    def __init__(self, work, version, route):
        self.work, self.version, self.route = work, version, route
        self.prefix = (work / f"torch-{version}").resolve()
        self.python = self.prefix / "bin/python"

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, env=INHERITED)

    def use(self, *arguments, cwd, **settings):
        """Runs Python with nothing of the build on any path."""
        settings |= {"PATH": f"{self.prefix}/bin:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
        settings |= {"HOME": str(self.work), "GLOO_SOCKET_IFNAME": "lo"}
        return run(self.python, *arguments, cwd=cwd, env=settings)

    def install(self):
        """Nothing else goes in, so that a dependency which Tenon fails to declare is missing."""
        run(sys.executable, "-m", "venv", "--clear", self.prefix, env=INHERITED)
        if self.version not in ("checkout", "newest"):
            self.pip("install", "--no-compile", f"torch=={self.version}.*")
        before = self.pip("freeze").splitlines()
        if self.route == "wheel":
            builder = [] if self.version == "checkout" else [self.python]
            source = run(ROOT / "dev", "wheel", *builder, env=INHERITED).splitlines()[-1]
        else:
            source = ROOT if self.route == "source" else f"git+{ROOT.as_uri()}"
        self.pip("install", "--no-compile", source)
        after = self.pip("freeze").splitlines()
        require(set(before) < set(after), "it changed other packages")
        return f"{source} beside {next(line for line in after if line.startswith('torch=='))}"

    def isolation(self):
        with tempfile.TemporaryDirectory() as folder:
            maps = self.use("-c", MAPPED, cwd=folder, TENON_DRIVER="host")
            self.use("-m", "torch_tenon", "doctor", cwd=folder)
        libraries = {Path(path) for path in re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)}
        for path in libraries:
            conda = any((parent / "conda-meta").is_dir() for parent in path.parents)
            require(not conda and not path.is_relative_to(ROOT), f"{path} was loaded")
        (onednn,) = (path for path in libraries if path.name.startswith("libdnnl.so"))
        require(onednn.is_relative_to(self.prefix), f"oneDNN came from {onednn}")
        runtimes = [path for path in libraries if re.match(r"lib[gi]?omp", path.name)]
        require(len(runtimes) == 1, f"the OpenMP runtimes are {runtimes}")
        return f"the doctor passes, and none of {len(libraries)} libraries is conda's"

    def resume(self):
        """The main job: FSDP in bfloat16, with a checkpoint, and then a second run from that."""
        with tempfile.TemporaryDirectory() as folder:
            self.use("-m", "torch_tenon", "doctor", cwd=folder)
            train = [ROOT / "examples/train_fsdp.py", *SMALL, "--precision=bf16"]
            first, second = (self.use(*train, f"--steps={n}", cwd=folder) for n in (10, 14))
        require(re.search(r"Resumed from \S*step-10\n", second), f"it did not resume:\n{second}")
        start, end = losses_in(first)[0], losses_in(second)[-1]
        require(end < start - 1, f"it did not learn:\n{first}{second}")
        return f"the doctor passes, and the loss falls from {start} to {end} over two runs"

    def vendor(self):
        """The first environment builds the driver, and the others install that same wheel."""
        wheels = self.work / "vendor"
        with tempfile.TemporaryDirectory() as folder:
            if not list(wheels.glob("*.whl")):
                self.use("-m", "torch_tenon", "sdk", "new", "chip", cwd=folder)
                self.pip("wheel", "--wheel-dir", wheels, f"{folder}/chip")
            self.pip("install", "--force-reinstall", *wheels.glob("*.whl"))
            report = self.use("-m", "torch_tenon", "conformance", "chip", cwd=folder)
            self.use("-m", "torch_chip", "doctor", cwd=folder)
        (library,) = self.prefix.glob("lib/*/site-packages/*/libtenon_chip.so")
        return f"{report.splitlines()[-1]}; SHA-256 {run('sha256sum', library)[:12]}"

    def losses(self, *arguments, **settings):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_bytes((ROOT / "examples/train_fsdp.py").read_bytes())
            shutil.copytree(ROOT / "examples/demo", Path(folder, "demo"))
            printed = self.use("train.py", *SMALL, *arguments, cwd=folder, **settings)
        losses = losses_in(printed)
        require(len(losses) == 11 and losses[-1] < losses[0] - 1, f"it did not learn:\n{printed}")
        return losses

    def example(self):
        want, found = self.losses("--device=cpu"), []
        for driver in ("host", "chip"):
            got = self.losses(TENON_DRIVER=driver)
            gap = max(abs(a - b) for a, b in zip(got, want, strict=True))
            require(gap < 1e-3, f"{driver} gave {got}, and the CPU {want}")
            found.append(f"{driver} within {gap:.4f}")
        return f"the CPU's losses fall from {want[0]} to {want[-1]}; {', '.join(found)}"

    def tests(self):
        """All the Python tests, on host and sim. It adds packages, so it comes last."""
        self.pip("uninstall", "--yes", "torch-chip")  # The tests have one of that name.
        self.pip("install", *TEST_PACKAGES)
        settings = {**INHERITED, "PATH": f"{self.prefix}/bin:{os.environ['PATH']}"}
        pytest = ["-m", "pytest", "-q", "--tb=short", "--numprocesses=2", "--dist=worksteal"]
        return run(self.python, *pytest, "-m", "not sweep", cwd=ROOT, env=settings).splitlines()[-1]


def check(plan, steps, work):
    """Returns the number of steps that failed."""
    failures = 0
    for each in plan:
        environment = Environment(work, *each.split(":"))
        for step in steps:
            try:
                print(f"{each} {step}: {getattr(environment, step)()}", flush=True)
            except CheckFailedError as failure:
                print(f"{each} {step} FAILED: {failure}", flush=True)
                failures += 1
                if step == "install":
                    break
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("plan", nargs="*", default=PLAN, metavar="TORCH:ROUTE", help=f"default: {' '.join(PLAN)}")
    add("--work", type=Path, metavar="DIR", help="keeps the environments, for later steps")
    add("--steps", nargs="+", choices=Environment.STEPS, default=Environment.STEPS)
    args = parser.parse_args()
    for each in args.plan:
        if not re.fullmatch(
            r"checkout:wheel|newest:(git|source)|\d+\.\d+:(wheel|git|source)", each
        ):
            parser.error(f"{each!r} is not like {', '.join(PLAN)}")
    with tempfile.TemporaryDirectory() as scratch:
        return 1 if check(args.plan, args.steps, (args.work or Path(scratch)).resolve()) else 0


if __name__ == "__main__":
    sys.exit(main())
