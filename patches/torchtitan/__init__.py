"""The patches of torchtitan. `_rows` lists them."""
