"""From statistics to limits, and from limits to a layout."""
