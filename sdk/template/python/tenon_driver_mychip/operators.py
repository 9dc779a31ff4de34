"""The Python side of the driver's own operators, such as their gradients.

Tenon imports this module once torch.ops.mychip has them, whatever the device is called.
"""
