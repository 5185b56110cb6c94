"""What the command says of itself: its help, and its completions in a shell."""

import os
import subprocess
import sys
from pathlib import Path

from typer.main import get_command

from jobrelay.cli.main import app
from tests.support.nodes import clean_environment


def without_help(command):
    yield from ([] if command.help else [command.name])
    yield from (f"{command.name} {it.name}" for it in command.params if not it.help)
    for inner in getattr(command, "commands", {}).values():
        yield from without_help(inner)


def test_every_command_and_option_has_help():
    assert list(without_help(get_command(app))) == []


def test_bash_completes_commands_and_options():
    script = """
        eval "$(jobrelay --show-completion)"
        COMP_WORDS=(jobrelay jobs sub) COMP_CWORD=2; _jobrelay_completion jobrelay; echo "${COMPREPLY[@]}"
        COMP_WORDS=(jobrelay jobs list --sta) COMP_CWORD=3; _jobrelay_completion jobrelay; echo "${COMPREPLY[@]}"
    """
    environment = clean_environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == ["submit", "--state"]
