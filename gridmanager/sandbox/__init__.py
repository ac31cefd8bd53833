"""Throwaway real HTCondor pools for the demo, the tests and the benchmarks."""
