"""What a table is: its shapes, dtypes, ids and statistics. Pure and frozen."""
