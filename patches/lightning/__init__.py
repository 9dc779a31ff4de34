"""The patches of Lightning. `_rows` lists them."""
