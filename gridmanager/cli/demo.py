"""`demo`: the product at work on throwaway real pools."""

from importlib.util import find_spec

import click

from gridmanager.cli.common import config_option
from gridmanager.service.api.protocol import Exit, RefusalError

HOW_TO_INSTALL = 'Install gridmanager with its extra `demo`: in a checkout, run `pip install ".[demo]"`.'


@click.command()
@click.option("--keep", is_flag=True, help="Leave the pools up to play with, until Ctrl-C.")
@config_option
def demo(keep: bool, config: object) -> None:
    """Show the product on throwaway real pools, then clean up. It uses settings of its own."""
    if find_spec("gridmanager_sandbox") is None:
        raise RefusalError(Exit.USAGE, f"the system packages leave the demo out. {HOW_TO_INSTALL}")
    if find_spec("jwt") is None:
        raise RefusalError(Exit.USAGE, f"the demo's libraries are not installed. {HOW_TO_INSTALL}")
    from gridmanager_sandbox import STABLE, Sandbox, SandboxError
    from gridmanager_sandbox.demo import Demo

    try:
        with Sandbox(STABLE) as box:
            steps = Demo(box)
            steps.show_observe_mode()
            steps.show_manage_mode()
            steps.show_bad_site()
            if keep:
                steps.keep_running()
    except SandboxError as error:
        raise RefusalError(Exit.UNKNOWN, f"the demo can't go on: {error}") from None
