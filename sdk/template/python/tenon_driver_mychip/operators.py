"""The Python side of the driver's own operators, such as their gradients.

Tenon imports this module once torch.ops.mychip has them, whatever the device is called. So do not
import torch_mychip here: that fails in a program that calls the device "tenon".
"""
