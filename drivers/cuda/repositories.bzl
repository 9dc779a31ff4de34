"""NVIDIA's toolkit, where there is one, and cuDNN's C++ frontend."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

# No platform has it. The package of @platforms//:incompatible would need a download.
constraint_setting(name = "part")

constraint_value(
    name = "absent",
    constraint_setting = ":part",
)

cc_library(
    name = "headers",
    hdrs = glob([folder + "/**" for folder in {includes}], allow_empty = True),
    includes = {includes},
)

cc_library(
    name = "libraries",
    linkopts = {linkopts},
)
"""

_DEFS = """
# For target_compatible_with: with no toolkit, `//...` leaves such targets out.
NEEDS_TOOLKIT = {needs}
HAS_CUDNN = {has_cudnn}
HAS_NCCL = {has_nccl}
CUDA_MAJOR = {major}
"""

def _cuda_repository(ctx):
    for variable in ["CUDA_HOME", "PATH"]:
        ctx.getenv(variable)
    ctx.watch(ctx.attr._probe)
    probe = ctx.execute([ctx.getenv("PYTHON_BIN_PATH", "python3"), ctx.path(ctx.attr._probe)])
    found = {} if probe.return_code else json.decode(probe.stdout)
    folders = found.get("includes", [])
    includes = ["include%d" % i for i in range(len(folders))]
    for folder, link in zip(folders, includes):
        ctx.symlink(folder, link)
    ctx.file("BUILD.bazel", _BUILD.format(includes = includes, linkopts = found.get("linkopts", [])))
    ctx.file("defs.bzl", _DEFS.format(
        needs = [] if found else ["@cuda//:absent"],
        has_cudnn = found.get("has_cudnn", False),
        has_nccl = found.get("has_nccl", False),
        major = found.get("major", 0),
    ))

cuda_repository = repository_rule(
    _cuda_repository,
    attrs = {"_probe": attr.label(default = "//tools/gpu_check:toolkit.py")},
    local = True,
)

_FRONTEND_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "cudnn_frontend",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)

filegroup(
    name = "notices",
    srcs = glob([
        "include/**/nlohmann/LICENSE*",
        "wheel/*.dist-info/licenses/*",
    ]),
    visibility = ["//visibility:public"],
)
"""

def _cudnn_frontend_repository(ctx):
    wheel = "nvidia-cudnn-frontend==" + ctx.attr.version
    python = ctx.getenv("PYTHON_BIN_PATH", "python3")

    # -E gets past an isolated build, which hides pip by PYTHONPATH. uv's environments have no pip.
    if ctx.execute([python, "-E", "-c", "import pip"]).return_code:
        ctx.execute([python, "-E", "-m", "venv", "installer"])
        python = ctx.path("installer/bin/python")
    pip = ctx.execute([python, "-E", "-m", "pip", "install", "--no-deps", "--no-compile", "--target=wheel", wheel])
    if pip.return_code:
        fail("pip cannot install %s:\n%s" % (wheel, pip.stderr))
    ctx.symlink("wheel/include", "include")
    ctx.file("BUILD.bazel", _FRONTEND_BUILD)

cudnn_frontend_repository = repository_rule(
    _cudnn_frontend_repository,
    attrs = {"version": attr.string()},
    doc = "The headers from NVIDIA's wheel.",
)
