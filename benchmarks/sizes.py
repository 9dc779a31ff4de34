"""What the torch and the MPI sides of the collective benchmark share."""

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
COLLECTIVE_BYTES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "32 MiB": 1 << 25}
"""Of the whole float32 buffer."""
ROUNDS = 7


def calls_in_a_turn(size: int) -> int:
    return min(100, max(3, (1 << 25) // size))
