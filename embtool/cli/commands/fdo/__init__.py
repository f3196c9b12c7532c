"""Store, compute and show FDO statistics and limits."""
