"""Wraps libraries that are already installed, so that the build downloads nothing."""

_PROBE = """
import json, os, sysconfig, torch
from torch.utils import cpp_extension
print(json.dumps({
    "python_include": sysconfig.get_path("include"),
    "includes": cpp_extension.include_paths(),
    "kineto": os.path.join(torch.__path__[0], "include", "kineto"),
    "lib": os.path.dirname(os.path.realpath(cpp_extension.library_paths()[0] + "/libtorch_cpu.so")),
    "python_lib": cpp_extension.library_paths()[0],
    "abi": int(torch._C._GLIBCXX_USE_CXX11_ABI),
    "version": str(torch.__version__),
}))
"""

_TORCH_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["@tenon//bazel:torch_users"])

cc_library(
    name = "torch",
    hdrs = glob(["include/**"]),
    defines = ["_GLIBCXX_USE_CXX11_ABI={abi}"],
    includes = ["include", "include/torch/csrc/api/include"],
    linkopts = ["-L{lib}", "-Wl,-rpath,{lib}", "-ltorch", "-ltorch_cpu", "-lc10"],
)

cc_library(
    name = "kineto",
    hdrs = glob(["kineto/**"]),
    defines = ["FMT_HEADER_ONLY", "KINETO_NAMESPACE=libkineto"],
    includes = ["kineto"],
    deps = [":torch"],
)

cc_library(
    name = "python",
    hdrs = glob(["python_include/**"]),
    includes = ["python_include"],
    linkopts = ["-L{python_lib}", "-Wl,-rpath,{python_lib}", "-ltorch_python"],
    deps = [":torch"],
)
"""

def _required(ctx, variable):
    value = ctx.getenv(variable)
    if not value:
        fail("%s is not set. Run Bazel as `./dev bazel ARGS`, which sets it." % variable)
    return value

def _torch_repository(ctx):
    python = _required(ctx, "PYTHON_BIN_PATH")
    probe = ctx.execute([python, "-c", _PROBE], environment = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    if probe.return_code:
        fail("%s cannot import torch:\n%s" % (python, probe.stderr))
    found = json.decode(probe.stdout.splitlines()[-1])

    # conda keeps torch's headers among unrelated ones, so take these folders alone.
    for folder in ["ATen", "c10", "caffe2", "fmt", "pybind11", "torch"]:
        homes = [ctx.path(root).get_child(folder) for root in found["includes"]]
        ctx.symlink([home for home in homes if home.exists][0], "include/" + folder)
    ctx.symlink(found["kineto"], "kineto")
    ctx.symlink(found["python_include"], "python_include")
    ctx.file("BUILD.bazel", _TORCH_BUILD.format(**found))
    ctx.file("defs.bzl", "TORCH_VERSION = %r\n" % found["version"])

torch_repository = repository_rule(
    _torch_repository,
    doc = "The LibTorch of the interpreter that PYTHON_BIN_PATH names.",
)

_PREFIX_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files({libraries})

filegroup(
    name = "notices",
    srcs = glob(["notices/*"], allow_empty = True),
)

cc_library(
    name = "{name}",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    linkopts = {linkopts},
)
"""

def _prefix_library(ctx):
    prefix = _required(ctx, ctx.attr.variable)
    for folder in ctx.attr.headers:
        ctx.symlink("%s/include/%s" % (prefix, folder), "include/" + folder)
    paths = ["%s/lib/%s" % (prefix, library) for library in ctx.attr.libraries]
    for path, library in zip(paths, ctx.attr.libraries):
        ctx.symlink(path, library)
    if ctx.attr.notices:
        ctx.symlink("%s/%s" % (prefix, ctx.attr.notices), "notices")
    ctx.file("BUILD.bazel", _PREFIX_BUILD.format(
        name = ctx.name,
        libraries = ctx.attr.libraries,
        linkopts = paths + ["-Wl,-rpath,%s/lib" % prefix] if paths else [],
    ))
    ctx.file("defs.bzl", "PREFIX = %r\n" % prefix)

prefix_library = repository_rule(
    _prefix_library,
    attrs = {
        "headers": attr.string_list(doc = "Folders under include/."),
        "libraries": attr.string_list(doc = "Files under lib/."),
        "notices": attr.string(doc = "The folder of licences that must ship with the library."),
        "variable": attr.string(default = "TENON_BUILD_PREFIX", doc = "It names the prefix."),
    },
    doc = "A shared library, or headers alone, installed under a prefix.",
)
