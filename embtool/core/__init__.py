"""Pure, frozen descriptions: tables, topologies, layouts and errors. Nothing here does I/O."""
