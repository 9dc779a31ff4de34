"""`torch.compile`. Apart from `flex`, its modules are imported only once torch's compiler is in."""
