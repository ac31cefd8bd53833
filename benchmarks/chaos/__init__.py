"""Runs jobs through manage mode on real pools under a seeded storm of faults, then checks what became of them."""
