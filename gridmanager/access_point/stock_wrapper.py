"""`gridmanager-stock`: the schedd runs it as condor_gridmanager, which it becomes with a narrower constraint."""

import os
import sys
from urllib.parse import quote, unquote

from gridmanager.bindings.expressions import our_jobs

NAME = "gridmanager-stock"
STOCK = "--stock="
LEAVE = "--leave="


def leave_option(constraint: str) -> str:
    """Percent-encoded, so that neither HTCondor's macros nor its argument quoting can change it."""
    return LEAVE + quote(constraint, safe="=")


def exclusion(constraint: str) -> str:
    return f" && !{our_jobs(constraint)}"


def main() -> None:
    stock, leaves, arguments = None, [], []
    for argument in sys.argv[1:]:
        if argument.startswith(STOCK):
            stock = argument.removeprefix(STOCK)
        elif argument.startswith(LEAVE):
            leaves.append(unquote(argument.removeprefix(LEAVE)))
        else:
            arguments.append(argument)
    if not stock or not leaves or "-C" not in arguments[:-1]:
        print(f"{NAME} is for the schedd to run. See `gridmanager condor-config`.", file=sys.stderr)
        sys.exit(2)
    place = arguments.index("-C") + 1
    arguments[place] = f"({arguments[place]})" + "".join(exclusion(each) for each in leaves)
    from gridmanager.access_point import standby  # It loads the bindings, which the commands do without.

    if standby.wait_for_job(arguments[place]):
        os.execv(stock, ["condor_gridmanager", *arguments])
