"""`diagnose` as people read it."""
