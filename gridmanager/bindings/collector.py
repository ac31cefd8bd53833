"""Finds a schedd in a collector, by the names that HTCondor's tools take."""

import socket
from typing import Any

import htcondor2

from gridmanager.bindings.ads import Ad
from gridmanager.bindings.configuration import configured
from gridmanager.bindings.expressions import operand

LOCATION = ["Name", "MyAddress", "CondorVersion", "MyType"]


def find_schedd(collector: Any, name: str) -> Ad | None:
    """Like `Collector.locate`, which would put the name into its constraint unquoted."""
    found = collector.query(htcondor2.AdType.Schedd, f"Name == {operand(name)}", LOCATION)
    if not found and (full := full_name(name)) != name:
        return find_schedd(collector, full)
    return found[0] if found else None


def full_name(name: str) -> str:
    """HTCondor's tools take a bare word for a host, and look it up."""
    if "@" in name or "." in name:
        return name
    if "." in (full := socket.getfqdn(name)):
        return full
    domain = str(configured("DEFAULT_DOMAIN_NAME") or "").strip(".")
    return f"{name}.{domain}" if domain else name
