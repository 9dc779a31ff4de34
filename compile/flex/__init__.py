"""`flex_attention`, by tiles of scores."""
