"""Throwaway real HTCondor pools and ARC CEs for the demo, the tests and the benchmarks."""

from gridmanager.sandbox.arc import ArcLink, ArcSite
from gridmanager.sandbox.box import Sandbox
from gridmanager.sandbox.compute_element import ComputeElement
from gridmanager.sandbox.condor_config import OLD_PEERS
from gridmanager.sandbox.host import owners, wait_for
from gridmanager.sandbox.install import CURRENT, STABLE, SandboxError
from gridmanager.sandbox.pool import Pool
from gridmanager.sandbox.relay import Relay
from gridmanager.sandbox.schedd import Schedd
from gridmanager.sandbox.service import Service

__all__ = [
    "CURRENT",
    "OLD_PEERS",
    "STABLE",
    "ArcLink",
    "ArcSite",
    "ComputeElement",
    "Pool",
    "Relay",
    "Sandbox",
    "SandboxError",
    "Schedd",
    "Service",
    "owners",
    "wait_for",
]
