"""Operations that change a set's tables."""
