"""A shared vector as a column beside a register tile."""

import tilewright as tw


def down(vector: tw.SharedTile, tile: tw.Value) -> tw.Value:
    """A column, with an element for each of the tile's rows."""
    assert tile.layout
    return tw.load(vector, like=tile.layout.T)[:, None]
