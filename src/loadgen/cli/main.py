"""The entry point. Slow imports wait until a command runs, so that --help is quick."""

import io
import os
import signal
import sys

import click

from loadgen.cli.command import MeasureCommand
from loadgen.cli.demo import make_demo
from loadgen.cli.screen import complain
from loadgen.cli.subcommands import burst, compare, explain, report
from loadgen.errors import BrokenReplyError, LoadgenError

_NOTHING_COMPLETED, _ERROR = 3, 99


@click.pass_context
def _measure(ctx: click.Context, /, **_: object) -> int:
    from loadgen.cli.run import measure
    from loadgen.planning.flags import Flags

    return measure(Flags.from_command_line(ctx))


def _run(arguments: list[str]) -> int:
    subcommands = {"demo": make_demo(_run), "explain": explain, "burst": burst, "compare": compare, "report": report}
    command: click.Command = MeasureCommand(_measure, subcommands)
    name = "loadgen"
    if arguments and arguments[0] in subcommands:
        command, name, arguments = subcommands[arguments[0]], f"loadgen {arguments[0]}", arguments[1:]
    try:
        with command.make_context(name, arguments, help_option_names=["-h", "--help"]) as ctx:
            return int(command.invoke(ctx))
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _ERROR
    except click.ClickException as error:
        raise LoadgenError(f"{error.format_message()}\nSee `{name} --help`.") from None


def _exit_on_signal(number: int, _: object) -> None:
    """By an exception, so that what has been started is cleaned up."""
    sys.exit(128 + number)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's C core would log the errors that loadgen explains itself.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, _exit_on_signal)
    try:
        if any("\udc80" <= character <= "\udcff" for character in "".join(sys.argv[1:])):
            raise LoadgenError("an argument is not valid UTF-8.")
        sys.exit(_run(sys.argv[1:]))
    except LoadgenError as error:
        complain("error", str(error))
        sys.exit(_NOTHING_COMPLETED if isinstance(error, BrokenReplyError) else _ERROR)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        sys.exit(_ERROR)
