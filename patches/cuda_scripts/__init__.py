"""The patches that run a CUDA script on the tenon device. `_rows` lists them."""
