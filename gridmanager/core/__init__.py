"""Plain values and the rules over them. Nothing here does I/O or reads a clock."""
