workspace(name = "tenon")

load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")
load("//bazel:repositories.bzl", "prefix_library", "torch_repository")
load("//drivers/cuda:repositories.bzl", "cuda_repository", "cudnn_frontend_repository")

# Where Debian's packages can be had, ./dev overrides this with them, so it needs no internet.
http_archive(
    name = "rules_cc",
    sha256 = "2037875b9a4456dce4a79d112a8ae885bbc4aad968e6587dca6e64f3a0900cdf",
    strip_prefix = "rules_cc-0.0.9",
    urls = ["https://github.com/bazelbuild/rules_cc/releases/download/0.0.9/rules_cc-0.0.9.tar.gz"],
)

torch_repository(name = "torch")

cuda_repository(name = "cuda")

cudnn_frontend_repository(
    name = "cudnn_frontend",
    version = "1.18.0",
)

prefix_library(
    name = "onednn",
    headers = ["oneapi/dnnl"],
    libraries = ["libdnnl.so.3"],
    notices = "share/doc/dnnl",
)

prefix_library(
    name = "highway",
    headers = ["hwy"],
    libraries = ["libhwy.so.1"],
)

prefix_library(
    name = "opencl_headers",
    headers = ["CL"],
    variable = "TENON_HEADERS_PREFIX",
)

prefix_library(
    name = "gtest",
    headers = ["gtest"],
    libraries = [
        "libgtest_main.so",
        "libgtest.so",
    ],
)
