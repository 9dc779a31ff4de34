"""Importing this package registers the chip as a PyTorch device.

`python -m torch_mychip doctor` checks it. Put your own API after the call below.
"""

import torch_tenon_vendor

torch_tenon_vendor.register(__name__, device="mychip", driver="mychip")
