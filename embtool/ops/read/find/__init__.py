"""`find`: which rows are unhealthy, untrained, changed, large or near another."""
