"""Operations on FDO statistics and limits."""
