"""Holds the driver's library. Importing it registers nothing."""
