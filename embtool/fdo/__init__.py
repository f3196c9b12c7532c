"""FDO statistics: how many ids each SparseCore partition sees, and the limits that follow."""
