"""FDO statistics as a set stores them, and as trainers exchange them."""
