"""ARC CEs, through their REST interface."""
