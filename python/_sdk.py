"""The vendor's commands: `sdk` and `conformance`. They load neither torch nor the extension."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

from torch_tenon import _drivers, _name

_ROOT = Path(__file__).parent / "sdk"
_PLACEHOLDER = "mychip"
# What a project takes along, so that it builds with no Tenon installed.
_COPIED = ("include", "share/cmake")
# What --compiler changes in the template's files, beside adding compiler.c: (file, old, new).
_COMPILER_EDITS = (
    ("mychip.c", "a Tenon driver at level 1.", "a Tenon driver's runtime."),
    ("mychip.c", "200809L\n", "200809L\n#define TENON_ABI_MINOR 1\n"),
    ("mychip.c", "<tenon/driver.h>\n", "<tenon/driver.h>\n#include <tenon/ext/compile.h>\n"),
    (
        "mychip.c",
        "char* first_byte(",
        "/* For compiler.c. */\n"
        "char* memory_data(const TenonMemory* memory) { return memory->data; }\n\n"
        "char* first_byte(",
    ),
    (
        "mychip.c",
        "const TenonDriver* tenon_driver(",
        "extern const TenonCompiler compiler;\n"
        "static const TenonExtension* const extensions[] = {&compiler.extension, NULL};\n\n"
        "const TenonDriver* tenon_driver(",
    ),
    ("mychip.c", "operators run on the host", "Tenon's portable kernels serve"),
    ("mychip.c", "through Gloo. */\n", "through Gloo. */\n      .extensions = extensions,\n"),
    ("CMakeLists.txt", "Tenon 1 CONFIG", "Tenon 1.1 CONFIG"),
    ("CMakeLists.txt", "SHARED mychip.c", "SHARED mychip.c compiler.c"),
    ("CMakeLists.txt", "Tenon::driver", "Tenon::driver ${CMAKE_DL_LIBS} -pthread"),
    ("README.md", "is the whole driver", "is its runtime"),
    (
        "README.md",
        "must do.\n",
        "must do.\n\n"
        "`compiler.c` compiles and launches Tenon's portable kernels, so that the driver needs no "
        "kernel of its own. The\nsystem's `c++` stands in for the chip's compiler, and must be on "
        "`PATH` when the driver runs.\n"
        "`tenon-sdk/include/tenon/ext/compile.h` has that contract.\n",
    ),
)


def _check_name(name: str) -> None:
    # It becomes a C identifier, a Python package, a distribution and a namespace of operators.
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        sys.exit(
            f"sdk new: {name!r} cannot name a driver. Use lower-case letters, digits and inner "
            "underscores, and start with a letter."
        )
    if name in {
        "host",
        "sim",
        "cuda",
        "opencl",
        "aten",
        "prim",
        "prims",
        "c10d",
        "tenon",
        "tenon_vendor",
    }:
        sys.exit(f"sdk new: Tenon or torch already uses the name {name!r}. Choose another.")


def _template(*, with_compiler: bool) -> dict[str, str]:
    folder = _ROOT / "template"
    paths = [*filter(Path.is_file, folder.iterdir()), *folder.glob("python/*/*.py")]
    files = {str(path.relative_to(folder)): path.read_text() for path in paths}
    if with_compiler:
        files["compiler.c"] = (folder / "compiler/compiler.c").read_text()
        for name, old, new in _COMPILER_EDITS:
            files[name] = files[name].replace(old, new)
    return files


def _new_project(args: argparse.Namespace) -> int:
    _check_name(args.name)
    if args.compiler and args.name == "compiler":
        sys.exit("sdk new: the project has another file named compiler.c. Choose another name.")
    project = Path(args.name)
    try:
        project.mkdir()
    except FileExistsError:
        sys.exit(f"sdk new: ./{project} already exists. Remove it, or choose another name.")
    except OSError as error:
        sys.exit(f"sdk new: cannot make ./{project}: {error.strerror}")
    flaw = _name.flaw_of(args.name)
    device = _name.DEFAULT if flaw else args.name
    for name, text in _template(with_compiler=args.compiler).items():
        path = project / name.replace(_PLACEHOLDER, args.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        named = text.replace(f'device="{_PLACEHOLDER}"', f'device="{device}"')
        path.write_text(named.replace(_PLACEHOLDER, args.name))
    for folder in _COPIED:
        shutil.copytree(
            _ROOT / folder, project / "tenon-sdk" / folder, copy_function=shutil.copyfile
        )
    print(f"Wrote ./{project}. Its README.md says how to build, check and install the driver.")
    if flaw:
        print(
            f"The device cannot be called {args.name!r}: {flaw}. It is called {device!r} until you "
            f"choose a name in ./{project}/python/torch_{args.name}/__init__.py."
        )
    return 0


def _print_folder(args: argparse.Namespace) -> int:
    if args.folder is None:
        args.parser.error("give --include, --root or `new NAME`")
    print(args.folder)
    return 0


def _run_conformance(args: argparse.Namespace) -> int:
    try:
        driver = _drivers.find_driver(args.driver)
    except _drivers.NoSuchDriverError as error:
        # The loader's message is about the variable.
        message = str(error).replace("TENON_DRIVER=", "DRIVER=", 1)
        args.parser.error(message)
    tool = _ROOT / "bin/tenon-conformance"
    os.execv(tool, [tool.name, *args.options, driver])


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    sdk = commands.add_parser("sdk", help="start a driver, or find the SDK's files")
    folders = sdk.add_mutually_exclusive_group()
    for flag, folder, what in [
        ("--include", _ROOT / "include", "the folder that holds tenon/driver.h"),
        ("--root", _ROOT, "the SDK's folder, for CMAKE_PREFIX_PATH or Bazel"),
    ]:
        folders.add_argument(
            flag, dest="folder", action="store_const", const=folder, help=f"print {what}"
        )
    sdk.set_defaults(run=_print_folder, parser=sdk)
    new = sdk.add_subparsers(metavar="new").add_parser("new", help="write a project in ./NAME")
    new.add_argument("name", metavar="NAME")
    new.add_argument(
        "--compiler",
        action="store_true",
        help="for a chip with a compiler, on which Tenon's portable kernels then run",
    )
    new.set_defaults(run=_new_project)

    conformance = commands.add_parser("conformance", help="check a driver against the ABI")
    conformance.add_argument("driver", metavar="DRIVER", help="a name or a path, as TENON_DRIVER")
    conformance.add_argument(
        "options",
        nargs=argparse.REMAINDER,
        metavar="OPTIONS",
        help="--only PATTERN, --list, --rules, --time, --junit FILE and more; --help has them all",
    ).required = False
    conformance.set_defaults(run=_run_conformance, parser=conformance)
