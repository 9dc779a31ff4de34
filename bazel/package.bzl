"""Assembles the subject folders into one importable tree."""

def _package_tree(ctx):
    links = []
    for target, folder in ctx.attr.contents.items():
        for source in target.files.to_list():
            link = ctx.actions.declare_file("/".join([ctx.label.name, folder, source.basename]).replace("/./", "/"))
            ctx.actions.symlink(output = link, target_file = source)
            links.append(link)
    return [DefaultInfo(files = depset(links))]

package_tree = rule(
    _package_tree,
    attrs = {
        "contents": attr.label_keyed_string_dict(
            allow_files = True,
            doc = "For each target, the folder of the tree that its files go in.",
        ),
    },
)
