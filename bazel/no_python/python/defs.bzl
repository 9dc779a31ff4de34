"""The two names that Bazel's built-in toolchains load."""

# buildifier: disable=native-py
def py_binary(**kwargs):
    native.py_binary(**kwargs)

# buildifier: disable=native-py
def py_test(**kwargs):
    native.py_test(**kwargs)
