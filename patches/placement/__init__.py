"""Gives the cores of the machine out among the ranks that torchrun starts on it."""
