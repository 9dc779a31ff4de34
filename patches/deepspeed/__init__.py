"""The patches of DeepSpeed. `_rows` lists them."""
