"""Throwaway real HTCondor pools for the demo, the tests and the benchmarks."""

from gridmanager.sandbox.box import Sandbox
from gridmanager.sandbox.host import owners, wait_for
from gridmanager.sandbox.install import SandboxError
from gridmanager.sandbox.pool import Pool
from gridmanager.sandbox.relay import Relay
from gridmanager.sandbox.schedd import Schedd
from gridmanager.sandbox.service import Service

__all__ = ["Pool", "Relay", "Sandbox", "SandboxError", "Schedd", "Service", "owners", "wait_for"]
