"""Importing this package registers the chip as a PyTorch device."""

import torch_tenon_vendor

torch_tenon_vendor.register(__name__, device="mychip", driver="mychip")
