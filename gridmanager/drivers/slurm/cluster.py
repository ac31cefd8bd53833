"""Asks one cluster about one account's jobs, and acts on them, through a shell that is open."""

import os
from collections.abc import Collection, Iterable, Mapping

from gridmanager.core.failures import CallError, Failure
from gridmanager.drivers.slurm import commands, ends
from gridmanager.drivers.slurm.commands import REVOKED, Row, by_cluster, split
from gridmanager.drivers.slurm.shell import Shell, quoted

LARGEST_EXIT_FILE = 16384  # Characters that are read.
RELEASED_AT_ONCE = (
    8  # Each is a request, and a controller may allow two a second. A reply shows that the call is alive.
)
_UNTIL_ONE_FAILS = (
    'gm_keep last true; gm_next() { [ "$(<"$gm/last.status")" != 0 ] || gm_keep last "$@"; gm_show last; }'
)
MOST_FILES = 1000  # On one command line.
# A file's folder may have been deleted. If the nearest that is left is empty, it is rather a mount point.
_READ = f"""
is_absent() {{
    [[ $(LC_ALL=C ls -d -- "$1" 2>&1) = *"No such file or directory" ]] || return
    local folder=${{1%/*}}; [ -d "$folder/" ] && return
    until [ -d "$folder/" ]; do folder=${{folder%/*}}; done
    [ -n "$(ls -A -- "$folder/")" ]
}}
for file; do
    if [ -f "$file" ] && [ -r "$file" ]; then text=; read -r -N {LARGEST_EXIT_FILE} text <"$file"; printf +%s "$text"
    elif is_absent "$file"; then printf +; fi
    printf %s "$0"
done"""


class Cluster:
    """`failures` say why a question about a cluster, by its name, got no answer.

    Accounting and exit files each get `patience` seconds, so that they can't keep the controller's answer from us.
    """

    def __init__(self, shell: Shell, patience: float) -> None:
        self.patience = patience
        self.shell, self._separator = shell, f"@{os.urandom(4).hex()}@"
        self.failures: dict[str, Failure] = {}
        self.keeps_accounts = True

    def ping(self) -> None:
        commands.check_ping(self.shell.run(commands.PING))

    def queue(self, remote_ids: Iterable[str], whole: bool = True) -> dict[str, Row]:
        """All that the controllers of these jobs have of the account. If not `whole`, other clusters may fail."""
        names, rows = list(by_cluster(remote_ids)), dict[str, Row]()
        if names:
            self.shell.send("\n".join(f"gm_run {commands.squeue(name, self._separator)}" for name in names))
        for name, ran in [(name, self.shell.ran()) for name in names]:
            try:
                rows |= commands.parse_squeue(ran, name, self._separator)
            except CallError as error:
                if whole or not name:
                    raise
                self.failures[name] = error.failure
        return rows | self._at_siblings([each for each, row in rows.items() if row.state == REVOKED])

    def _at_siblings(self, remote_ids: list[str]) -> dict[str, Row]:
        """These jobs as the clusters that took them have them. That is a request to each, so it is made only for these.

        A cluster that is named answers for itself alone.
        """
        if "" not in by_cluster(remote_ids):
            return {}
        ran = self.shell.run(commands.squeue("", self._separator, siblings=True))
        try:
            rows = commands.parse_squeue(ran, "", self._separator)
        except CallError:
            return {}
        return {each: rows[each] for each in remote_ids if each in rows}

    def accounts(self, remote_ids: Iterable[str]) -> dict[str, Row]:
        """What accounting has of these jobs."""
        rows: dict[str, Row] = {}
        for name, numbers in by_cluster(remote_ids).items():
            try:
                for start in range(0, len(numbers), commands.MOST_IDS):
                    ran = self.shell.run(
                        commands.sacct(name, numbers[start : start + commands.MOST_IDS], self._separator, self.patience)
                    )
                    found = commands.parse_sacct(ran, name, self._separator)
                    rows, self.keeps_accounts = rows | (found or {}), found is not None
            except CallError as error:
                self.failures[name] = error.failure
        return rows

    def exit_files(self, paths: Mapping[str, str]) -> dict[str, str]:
        """Takes their paths, and gives their text, by remote id. It is empty if there is none.

        One whose file system is away or hangs is left out.
        """
        texts, pairs = dict[str, str](), list(paths.items())
        for some in (dict(pairs[start : start + MOST_FILES]) for start in range(0, len(pairs), MOST_FILES)):
            words = quoted(["/bin/bash", "-c", _READ, self._separator, *some.values()])
            parts = self.shell.run(f"gm_within {self.patience:g} {words}").out.split(self._separator)[:-1]
            texts |= {each: part[1:] for each, part in zip(some, parts, strict=False) if part.startswith("+")}
        return texts

    def release(self, remote_ids: Collection[str]) -> tuple[list[str], Failure | None]:
        """Returns those that are released. One status stands for all, so after a failure only a look can tell."""
        lots = [
            commands.release(name, numbers[start : start + RELEASED_AT_ONCE])
            for name, numbers in by_cluster(remote_ids).items()
            for start in range(0, len(numbers), RELEASED_AT_ONCE)
        ]
        if lots:
            self.shell.send(
                "\n".join([_UNTIL_ONE_FAILS, *(f"gm_next gm_within {self.patience:g} {each}" for each in lots)])
            )
        results = [self.shell.ran() for _ in lots]
        if (failure := next((commands.failure_of("scontrol", ran) for ran in results if ran.status), None)) is None:
            return list(remote_ids), None
        rows = self.queue(remote_ids)
        return [each for each in remote_ids if each in rows and not is_held(rows[each])], failure

    def cancel(self, remote_ids: Collection[str], only_pending: bool = False) -> dict[str, Row]:
        """Returns the queue as it is afterwards, as scancel's status is no proof either way."""
        groups = by_cluster(remote_ids).items()
        failure = self._act([("scancel", commands.scancel(*each, only_pending)) for each in groups])
        rows = self.queue(remote_ids)
        if failure and not only_pending and any(each in rows and not ends.has_ended(rows[each]) for each in remote_ids):
            raise CallError(failure)
        return rows

    def cancel_if_waiting(self, remote_ids: Collection[str]) -> dict[str, Row]:
        """An older scancel tests for PENDING before it asks the controller. A hold keeps a job from starting then."""
        self._act([("scontrol", commands.hold(*each)) for each in by_cluster(remote_ids).items()])
        rows = self.cancel(remote_ids, only_pending=True)
        self.release(
            [each for each in remote_ids if each in rows and not is_going(rows[each]) and rows[each].state != "PENDING"]
        )
        return rows

    def _act(self, calls: list[tuple[str, str]]) -> Failure | None:
        results = [(tool, self.shell.run(command)) for tool, command in calls]
        return next((commands.failure_of(tool, ran) for tool, ran in results if ran.status), None)

    def is_unanswered(self, remote_id: str) -> bool:
        return split(remote_id)[1] in self.failures


def is_held(row: Row) -> bool:
    """As `sbatch --hold` leaves it."""
    return row.state == "PENDING" and row.reason == "JobHeldUser" and not row.restarts


def is_going(row: Row) -> bool:
    return row.state == "COMPLETING" or ends.has_ended(row)
