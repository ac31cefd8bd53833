"""Throwaway real HTCondor pools and ARC CEs for the demo, the tests and the benchmarks."""

from gridmanager_sandbox.arc import ArcLink, ArcSite
from gridmanager_sandbox.box import Sandbox
from gridmanager_sandbox.compute_element import ComputeElement
from gridmanager_sandbox.condor_config import OLD_PEERS
from gridmanager_sandbox.host import owners, wait_for
from gridmanager_sandbox.install import CURRENT, STABLE, SandboxError
from gridmanager_sandbox.pool import Pool
from gridmanager_sandbox.relay import Relay
from gridmanager_sandbox.schedd import Schedd
from gridmanager_sandbox.service import Service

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
