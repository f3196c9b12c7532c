"""`verify`, with its checks of values."""
