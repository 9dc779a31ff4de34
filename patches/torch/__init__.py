"""The patches of torch. `_rows` lists them, and the other modules hold the replacements."""
