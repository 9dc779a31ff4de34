"""The layout of the vendor's SDK, which is the same in its archive and in the wheel."""

_FOLDERS = {
    "//:LICENSE": "",
    "//sdk:bazel_files": "",
    "//sdk:cmake_files": "/share/cmake/Tenon",
    "//sdk:compiler_template": "/template/compiler",
    "//sdk:driver_package_template": "/template/python/tenon_driver_mychip",
    "//sdk:examples": "/examples",
    "//sdk:extension_headers": "/include/tenon/ext",
    "//sdk:include/tenon/driver.h": "/include/tenon",
    "//sdk:kit/tenon.pc": "/share/pkgconfig",
    "//sdk:template": "/template",
    "//sdk:torch_package_template": "/template/python/torch_mychip",
    "//sdk/conformance:tenon-conformance": "/bin",
}

def sdk_contents(root):
    """The `contents` of a package_tree that has the SDK in the folder `root`."""
    return {target: root + folder for target, folder in _FOLDERS.items()}
