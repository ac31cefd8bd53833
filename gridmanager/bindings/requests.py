"""What the service asks about credential files. Plain data only; this never loads the bindings."""

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.requests import Request


class Inspect(Request[list[Inspection]]):
    """`patient` rides out a file that is being rewritten. The reply stops short if very many files hang."""

    reply = list[Inspection]
    identities: list[Identity]
    patient: list[bool]


class DescribeCredential(Request[Stage]):
    reply = Stage
    identity: Identity
