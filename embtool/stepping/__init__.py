"""Running gradient steps on a draft of a set, within a memory budget."""
