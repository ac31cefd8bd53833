"""`gridmanager-stock`: the schedd runs it as condor_gridmanager, which it becomes with a narrower constraint."""

import os
import sys
from collections.abc import Sequence
from urllib.parse import quote, unquote

from gridmanager.core.text import printable
from gridmanager.drivers import GRID_TYPES, our_jobs

NAME = "gridmanager-stock"
STOCK = "--stock="
# By grid type. The first has the option without a suffix.
LEAVE = {name: f"--leave-{name}=" if index else "--leave=" for index, name in enumerate(GRID_TYPES)}
UNNAMED = "SCHEDD"  # The LOCALNAME of a schedd that was started without `-local-name`.


def leave_option(constraint: str, grid_type: str) -> str:
    """Percent-encoded, so that neither HTCondor's macros nor its argument quoting can change it."""
    return LEAVE[grid_type] + quote(constraint, safe="=")


def left_type(argument: str) -> str | None:
    return next((grid_type for grid_type, option in LEAVE.items() if argument.startswith(option)), None)


def exclusion(constraint: str, grid_type: str) -> str:
    return f" && !{our_jobs(constraint, [grid_type])}"


def configuration(wrapper: str, constraint: str, grid_types: Sequence[str], local_name: str) -> str:
    """The lines for one schedd. The others of its host read them too, so they must mean nothing to those."""
    stock = f"{STOCK}$(GRIDMANAGER_STOCK:$(SBIN)/condor_gridmanager)"
    kinds = " and ".join(GRID_TYPES[each].title for each in grid_types)
    leaves = " ".join(leave_option(constraint, each) for each in grid_types)
    return (
        f"# condor_gridmanager leaves these {kinds} jobs to gridmanager, and keeps all other grid jobs:\n"
        f"#   ({printable(constraint)})\n"
        "# Schedds with another -local-name are left as they are.\n"
        f'GRIDMANAGER_TAKEN_OVER = "$(LOCALNAME)" == "{"$(SUBSYSTEM)" if local_name == UNNAMED else local_name}"\n'
        "if $INT(GRIDMANAGER_TAKEN_OVER)\n"
        f"GRIDMANAGER = {wrapper}\n"
        f"GRIDMANAGER_ARGS = $(GRIDMANAGER_ARGS) {stock} {leaves}\n"
        "endif\n"
    )


def main() -> None:
    stock, leaves, arguments = None, [], []
    for argument in sys.argv[1:]:
        if argument.startswith(STOCK):
            stock = argument.removeprefix(STOCK)
        elif grid_type := left_type(argument):
            leaves.append(exclusion(unquote(argument.removeprefix(LEAVE[grid_type])), grid_type))
        else:
            arguments.append(argument)
    if not stock or not leaves or "-C" not in arguments[:-1]:
        print(f"{NAME} is for the schedd to run. See `gridmanager condor-config`.", file=sys.stderr)
        sys.exit(2)
    place = arguments.index("-C") + 1
    arguments[place] = f"({arguments[place]})" + "".join(leaves)
    from gridmanager.access_point import standby  # It loads the bindings, which the commands do without.

    if standby.wait_for_job(arguments[place]):
        os.execv(stock, ["condor_gridmanager", *arguments])
