"""The command line: each command parses its flags, calls one API function and prints the result."""

from greenroom.cli.commands import app
from greenroom.cli.output import INTERRUPTED
from greenroom.cli.streams import tolerate_closed_output
from greenroom.utils.process_tuning import tune_process
from greenroom.utils.threads import exit_without_joining_threads


def main() -> None:
    tune_process()
    tolerate_closed_output()
    with exit_without_joining_threads(INTERRUPTED):
        app(prog_name="greenroom")
