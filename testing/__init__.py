"""A pytest plugin that runs a checkout of PyTorch's tests on the device, in the place of CUDA.

    pytest -p torch_tenon.testing test/test_modules.py

Importing it changes nothing. It acts only in a run of pytest that names it.
"""

pytest_plugins = ["torch_tenon.testing._plugin"]
