"""Throwaway real HTCondor pools, ARC CEs and Slurm clusters for the demo, the tests and the benchmarks."""

from gridmanager_sandbox.arc import ArcLink, ArcSite
from gridmanager_sandbox.box import Sandbox
from gridmanager_sandbox.compute_element import ComputeElement
from gridmanager_sandbox.condor_config import OLD_PEERS
from gridmanager_sandbox.host import owners, wait_for
from gridmanager_sandbox.install import CURRENT, OLDSTABLE, STABLE, SandboxError
from gridmanager_sandbox.pool import Pool
from gridmanager_sandbox.relay import Relay
from gridmanager_sandbox.schedd import Schedd
from gridmanager_sandbox.service import Service
from gridmanager_sandbox.slurm import Slurm

__all__ = [
    "CURRENT",
    "OLDSTABLE",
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
    "Slurm",
    "owners",
    "wait_for",
]
