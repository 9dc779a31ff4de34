"""Runs clang-tidy as one action a source file, so that Bazel caches its verdicts."""

_COMMAND = """
report=$1; shift
"$@" > "$report" 2>&1 || { cat "$report"; exit 1; }
"""

# rules_cc 0.0.4, which Debian ships, has no file to load CcInfo or cc_common from.
# buildifier: disable=native-cc-info
# buildifier: disable=native-cc-common
def _clang_tidy(target, ctx):
    if CcInfo not in target or target.label.workspace_name:
        return []
    private = getattr(ctx.rule.attr, "implementation_deps", [])
    context = target[CcInfo].compilation_context
    if private:
        context = cc_common.merge_compilation_contexts(
            compilation_contexts = [context] + [dep[CcInfo].compilation_context for dep in private],
        )
    flags = ["-I."] + ["-D" + define for define in context.defines.to_list()]
    flags += ["-D" + define for define in target[CcInfo].compilation_context.local_defines.to_list()]
    flags += ["-I" + path for path in context.includes.to_list()]
    flags += ["-isystem" + path for path in context.system_includes.to_list()]
    flags += ["-iquote" + path for path in context.quote_includes.to_list()]
    reports = []
    for source in getattr(ctx.rule.files, "srcs", []):
        standard = {"c": "-std=c99", "cc": "-std=c++20"}.get(source.extension)
        if not standard or not source.is_source:
            continue
        report = ctx.actions.declare_file("%s.tidy/%s.txt" % (target.label.name, source.short_path))
        tidy = [ctx.var["CLANG_TIDY"], "--quiet", "--config-file=" + ctx.file._config.path, source.path]
        ctx.actions.run_shell(
            command = _COMMAND,
            arguments = [report.path] + tidy + ["--", standard] + flags,
            inputs = depset([source, ctx.file._config], transitive = [context.headers]),
            outputs = [report],
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy " + source.short_path,
        )
        reports.append(report)
    return [OutputGroupInfo(clang_tidy = depset(reports))]

clang_tidy = aspect(
    _clang_tidy,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
