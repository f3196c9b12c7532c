"""Operations that move tables in, out or to another layout."""
