"""Running a command as one process of a cluster."""
