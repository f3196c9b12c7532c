"""Running gradient steps on tables, within a memory budget."""
