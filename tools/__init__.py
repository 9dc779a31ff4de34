"""A regular package, so that an installed one named `tools` cannot take its place."""
