"""Compiles CUDA sources, which Bazel's C++ rules do not take."""

load("@cuda//:defs.bzl", "NVCC")

# rules_cc 0.0.4, which Debian ships, has no file to load CcInfo from.
# buildifier: disable=native-cc-info
def _nvcc_objects(ctx):
    context = ctx.attr.headers[CcInfo].compilation_context
    includes = ["."] + context.includes.to_list() + context.system_includes.to_list()
    flags = ["-I" + path for path in includes] + ["-D" + each for each in context.defines.to_list()]
    objects = []
    for number in range(ctx.attr.units):
        sources = ctx.files.srcs[number::ctx.attr.units]
        unit = ctx.actions.declare_file("%s_%d.cu" % (ctx.label.name, number))
        ctx.actions.write(unit, "".join(['#include "%s"\n' % source.path for source in sources]))
        output = ctx.actions.declare_file(unit.basename + ".pic.o")
        ctx.actions.run(
            executable = NVCC[0],
            arguments = NVCC[1:] + flags + ["-c", unit.path, "-o", output.path],
            inputs = depset([unit] + sources, transitive = [context.headers]),
            outputs = [output],
            mnemonic = "Nvcc",
            progress_message = "nvcc " + " ".join([source.basename for source in sources]),
            use_default_shell_env = True,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

nvcc_objects = rule(
    _nvcc_objects,
    attrs = {
        "headers": attr.label(doc = "A cc_library with all that the sources include."),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "units": attr.int(
            doc = "The sources are compiled together in this many runs, since each run of nvcc " +
                  "spends seconds on the headers alone. So their private names must differ.",
            mandatory = True,
        ),
    },
)
