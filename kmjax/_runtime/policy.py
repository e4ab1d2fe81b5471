"""The choices that depend on the kind of device. No other module asks which kind it is."""

from typing import NamedTuple

from kmjax._runtime.devices import default_device


class Policy(NamedTuple):
    """How work is cut up on one kind of device.

    Attributes:
        tile_entries: the numbers in one tile of a loop over points.
        tile_rows: the most points in such a tile.
        tile_side: the side of a square tile of a Gram matrix.
        held_entries: the most scores that are kept where keeping them saves making them again.
        drawn_entries: the most numbers of a sampler's draws that are kept for that reason.
        pass_entries: the activations and factors in one pass through a network.
        strip_entries: the scores of one leaf that are multiplied out at a time.
        repair_rows: the rows of a distance matrix that one step computes again directly.
        qr_rows: the rows of scores that one QR factorisation takes, at the least.
        side_by_side: how many small jobs, such as the integral of each covariate, run at once.
        steers_compiler: whether to add the matmuls and the tiles that only XLA's CPU code needs.
    """

    tile_entries: int
    tile_rows: int
    tile_side: int
    held_entries: int
    drawn_entries: int
    pass_entries: int
    strip_entries: int
    repair_rows: int
    qr_rows: int
    side_by_side: int
    steers_compiler: bool


# A tile fits the cache of a core.
CPU = Policy(
    tile_entries=2**20,
    tile_rows=2048,
    tile_side=768,
    held_entries=2**25,
    drawn_entries=2**22,
    pass_entries=2**24,
    strip_entries=2**22,
    repair_rows=8,
    qr_rows=256,
    side_by_side=1,
    steers_compiler=True,
)
# A tile fills the device, since each step of a loop costs a launch.
ACCELERATOR = Policy(
    tile_entries=2**25,
    tile_rows=2**16,
    tile_side=4096,
    held_entries=2**28,
    drawn_entries=2**26,
    pass_entries=2**28,
    strip_entries=2**26,
    repair_rows=512,
    qr_rows=2**14,
    side_by_side=256,
    steers_compiler=False,
)


def policy() -> Policy:
    """The choices for the default device."""
    return CPU if default_device().platform == "cpu" else ACCELERATOR


def rows_per_tile(width: int) -> int:
    """How many rows of `width` numbers make a tile."""
    return min(max(policy().tile_entries // max(width, 1), 8), policy().tile_rows)


def rows_held(width: int) -> int:
    """How many rows of `width` scores to hold at a time, where more rows save repeated work."""
    return max(policy().held_entries // max(width, 1), 4)
