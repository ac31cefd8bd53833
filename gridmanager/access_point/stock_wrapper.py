"""`gridmanager-stock`: the schedd runs it as condor_gridmanager, which it becomes with a narrower constraint."""

import os
import sys
from urllib.parse import quote, unquote

from gridmanager.bindings.expressions import our_jobs
from gridmanager.core.text import printable

NAME = "gridmanager-stock"
STOCK = "--stock="
LEAVE = "--leave="
UNNAMED = "SCHEDD"  # The LOCALNAME of a schedd that was started without `-local-name`.


def leave_option(constraint: str) -> str:
    """Percent-encoded, so that neither HTCondor's macros nor its argument quoting can change it."""
    return LEAVE + quote(constraint, safe="=")


def exclusion(constraint: str) -> str:
    return f" && !{our_jobs(constraint)}"


def configuration(wrapper: str, constraint: str, local_name: str) -> str:
    """The lines for one schedd. The others of its host read them too, so they must mean nothing to those."""
    stock = f"{STOCK}$(GRIDMANAGER_STOCK:$(SBIN)/condor_gridmanager)"
    return (
        "# condor_gridmanager leaves these HTCondor-C jobs to gridmanager, and keeps all other grid jobs:\n"
        f"#   ({printable(constraint)})\n"
        "# Schedds with another -local-name are left as they are.\n"
        f'GRIDMANAGER_TAKEN_OVER = "$(LOCALNAME)" == "{"$(SUBSYSTEM)" if local_name == UNNAMED else local_name}"\n'
        "if $INT(GRIDMANAGER_TAKEN_OVER)\n"
        f"GRIDMANAGER = {wrapper}\n"
        f"GRIDMANAGER_ARGS = $(GRIDMANAGER_ARGS) {stock} {leave_option(constraint)}\n"
        "endif\n"
    )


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
