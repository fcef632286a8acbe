"""Standard output and standard error. A reader that goes away loses the text, never the results."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from loadgen.errors import LoadgenError
from loadgen.reporters.text import clean

if TYPE_CHECKING:
    from rich.console import Console


def complain(kind: str, message: str) -> None:
    with suppress(OSError):
        sys.stderr.write(f"{kind}: {clean(message)}\n")
        sys.stderr.flush()


def show(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        raise lost_output(error) from None


def lost_output(error: OSError) -> LoadgenError:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail again as it exits.
    return LoadgenError(f"cannot write to standard output: {error.strerror}.")


def wants_table(chosen: str | None) -> bool:
    return chosen == "table" or (chosen is None and sys.stdout.isatty())


def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, markup=False, emoji=False)


def draw(renderable: object) -> None:
    target = console()
    with target.capture() as captured:
        target.print(renderable)
    show(captured.get())
