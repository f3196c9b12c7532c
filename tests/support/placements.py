"""Random placements, and where their ids lie by plain enumeration."""

import numpy as np
from hypothesis import strategies as st

from embtool.layout.placement import Placement


@st.composite
def placements(draw, most_rows=200):
    shards, interleaved = draw(st.integers(1, 24)), draw(st.booleans())
    rotation = draw(st.integers(0, shards - 1)) if interleaved else 0
    return Placement(draw(st.integers(1, most_rows)), shards, interleaved, rotation)


def ids_by_shard(placement):
    ids = np.arange(placement.rows)
    if not placement.interleaved:
        return [part.tolist() for part in np.array_split(ids, placement.shards)]
    shard_of = (ids + placement.rotation) % placement.shards
    return [ids[shard_of == shard].tolist() for shard in range(placement.shards)]
