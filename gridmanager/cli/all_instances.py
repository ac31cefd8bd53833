"""`--all`: puts one request to every instance at once. One that fails is named, and doesn't hide the others."""

import functools
import heapq
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from gridmanager.cli import client, instances, tables
from gridmanager.cli.common import config_option, exit_with, load, locate, print_json, warn
from gridmanager.cli.instances import Instance
from gridmanager.cli.tables import Json
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import NO_DOWNTIME, NO_SITE, Exit, RefusalError
from gridmanager.service.state.drains import is_glob, site_named
from gridmanager.settings.schema import Settings

PATIENCE = 30.0  # Seconds for a daemon to give its status, which shows that it is alive.
Question = Callable[[Settings], list[Json]]


class Host:
    """Its answers gain `instance` and `local_schedd`. `refusals` holds, by instance, why any gave none."""

    def __init__(self, found: list[Instance], patience: float = PATIENCE) -> None:
        self._instances, self._patience = found, patience
        self.refusals: dict[str, RefusalError] = {}

    def statuses(self, request: protocol.Status | None = None) -> list[Json]:
        if request is None or request == protocol.Status():
            return self._gather(self._instances, None)
        reports = self._gather(self._instances, lambda settings: [client.ask(settings, request, self._patience)])
        self._excuse_unknown_sites()
        return reports

    def rows(self, command: protocol.Command) -> list[Json]:
        rows = self._gather(self._instances, lambda settings: client.ask(settings, command))
        self._excuse_unknown_sites()
        return rows

    def stream(self, events: Callable[[Settings], Iterator[Json]], live: bool) -> Iterator[Json]:
        """The events of all, in order of time. If they are `live`, each comes as soon as it is read."""
        labels = {each["instance"]: each for each in self._gather(self._instances, lambda _: [{}])}

        def of(instance: Instance) -> Iterator[Json]:
            try:
                yield from (labels[instance.name] | each for each in events(instance.settings))
            except RefusalError as refusal:
                self.refusals[instance.name] = refusal

        streams = [of(each) for each in self._instances if each.name in labels]
        if live and streams:  # There is no end at which to name those that are missing.
            for problem in self.problems():
                warn(problem)
        yield from _as_they_come(streams) if live else heapq.merge(*streams, key=lambda each: each["time"])
        self._excuse_unknown_sites()

    def _excuse_unknown_sites(self) -> None:
        """That an instance doesn't know a site or a downtime is no fault, if another does."""
        if len(self.refusals) < len(self._instances):
            unknown = (NO_SITE, NO_DOWNTIME)
            self.refusals = {name: each for name, each in self.refusals.items() if not str(each).startswith(unknown)}

    def drain(self, request: protocol.Drain) -> list[Json]:
        """An instance with no jobs at a site doesn't know its name, so it is told what the others take that for."""
        if request.id is not None:
            return self.rows(request)
        request = replace(request, start=request.start or time.time())  # With one start, it has one id everywhere.
        trial = self.rows(replace(request, dry_run=True))
        named = (row["resource"] for row in trial if site_named(row["resource"]) and not is_glob(request.resource))
        requests = [replace(request, resource=each) for each in dict.fromkeys(named)] or [request]
        silent = {name for name, refusal in self.refusals.items() if refusal.status is Exit.UNKNOWN}
        rows = self._gather(
            [each for each in self._instances if each.name not in silent],
            lambda settings: [row for each in requests for row in client.ask(settings, each)],
        )
        self._excuse_unknown_sites()
        return rows

    def problems(self) -> list[str]:
        return [f"instance {name}: {refusal}" for name, refusal in sorted(self.refusals.items())]

    def status(self) -> Exit:
        return max((refusal.status for refusal in self.refusals.values()), default=Exit.FINE)

    def _gather(self, asked: list[Instance], question: Question | None) -> list[Json]:
        answers = [_in_background(functools.partial(self._ask, each, question)) for each in asked]
        rows = []
        for instance, answer in zip(asked, answers, strict=True):
            self.refusals.pop(instance.name, None)
            try:
                rows += answer.result()
            except RefusalError as refusal:
                self.refusals[instance.name] = refusal
        return rows

    def _ask(self, instance: Instance, question: Question | None) -> list[Json]:
        try:
            # Nobody's jobs are counted, if only its name is wanted.
            status = client.ask(instance.settings, protocol.Status(owner="" if question else None), self._patience)
        except client.NoDaemonError as error:
            raise client.NoDaemonError(instance.problem or error.cause) from None
        labels = {"instance": instance.name, "local_schedd": status["local"]["schedd"]}
        return [labels | row for row in (question(instance.settings) if question else [status])]


def _in_background(work: Callable[[], list[Json]]) -> Future[list[Json]]:
    """An executor would make Ctrl-C wait for a daemon that hangs."""
    future: Future[list[Json]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _as_they_come(streams: list[Iterator[Json]]) -> Iterator[Json]:
    waiting: queue.Queue[Json | None] = queue.Queue(1000)

    def read(stream: Iterator[Json]) -> None:
        try:
            for each in stream:
                waiting.put(each)
        finally:
            waiting.put(None)

    for stream in streams:
        threading.Thread(target=read, args=[stream], daemon=True).start()
    for _ in streams:
        yield from iter(waiting.get, None)


def show_rows(
    asked: Settings | Host,
    command: protocol.Command,
    as_json: bool,
    describe: Callable[[list[Json]], list[str]],
    order: Callable[[Json], Any] = lambda row: 0,
) -> None:
    """`order` merges the rows of several instances."""
    rows = sorted(asked.rows(command), key=order) if isinstance(asked, Host) else client.ask(asked, command)
    if as_json:
        print_json(rows)
    elif rows or not (isinstance(asked, Host) and asked.refusals):  # "No jobs" would be more than is known.
        tables.show(describe(rows))


def with_settings_or_host(command: Callable[..., Exit | None]) -> Callable[..., None]:
    """Like `with_settings`, but adds `--all`, with which the first argument is a `Host`."""

    @click.option("--all", "everywhere", is_flag=True, help="Ask every instance on this host.")
    @config_option
    @functools.wraps(command)
    def run(config: Path | None, everywhere: bool, **options: Any) -> None:
        def for_host() -> Exit:
            host = Host(instances.find(locate(config)))
            status = command(host, **options)
            sys.stdout.flush()
            for problem in host.problems():
                warn(problem)
            return max(status or Exit.FINE, host.status())

        exit_with(for_host if everywhere else lambda: command(load(config)[0], **options))

    return run
