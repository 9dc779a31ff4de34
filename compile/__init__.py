"""`torch.compile`. Only the patches import this package's modules, once torch's compiler is in."""
