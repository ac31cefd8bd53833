"""`demo`: the product at work on throwaway real pools."""

import click

from gridmanager.cli.common import config_option
from gridmanager.service.api.protocol import Exit, RefusalError


@click.command()
@click.option("--keep", is_flag=True, help="Leave the pools up to play with, until Ctrl-C.")
@config_option
def demo(keep: bool, config: object) -> None:
    """Show the product on throwaway real pools, then clean up. It uses settings of its own."""
    from gridmanager.cli.story import Story
    from gridmanager.sandbox import STABLE, Sandbox, SandboxError

    try:
        with Sandbox(STABLE) as box:
            story = Story(box)
            story.observe()
            story.manage()
            if keep:
                story.stay()
    except SandboxError as error:
        raise RefusalError(Exit.UNKNOWN, f"the demo can't go on: {error}") from None
