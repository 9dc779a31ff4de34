"""Compiles CUDA sources, which Bazel's C++ rules do not take."""

load("@cuda//:defs.bzl", "NVCC")

# rules_cc 0.0.4, which Debian ships, has no file to load CcInfo from.
# buildifier: disable=native-cc-info
def _nvcc_objects(ctx):
    context = ctx.attr.headers[CcInfo].compilation_context
    includes = ["."] + context.includes.to_list() + context.system_includes.to_list()
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file(source.basename + ".pic.o")
        ctx.actions.run(
            executable = NVCC[0],
            arguments = NVCC[1:] + ["-I" + path for path in includes] + ["-c", source.path, "-o", output.path],
            inputs = depset([source], transitive = [context.headers]),
            outputs = [output],
            mnemonic = "Nvcc",
            progress_message = "nvcc " + source.short_path,
            use_default_shell_env = True,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

nvcc_objects = rule(
    _nvcc_objects,
    attrs = {
        "headers": attr.label(doc = "A cc_library with all that the sources include."),
        "srcs": attr.label_list(allow_files = [".cu"]),
    },
)
