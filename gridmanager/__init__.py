"""Tracks and manages HTCondor-C and ARC jobs. The command line is the interface: no module here is public."""

__version__ = "0.3.0"
__all__ = ["__version__"]
