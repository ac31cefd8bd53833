"""The real service in memory, on a virtual clock, under seeded faults: `make chaos ARGS=--simulated`."""
