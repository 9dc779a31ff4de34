"""An Inductor backend that writes the portable dialect, for a driver that has a compiler."""
