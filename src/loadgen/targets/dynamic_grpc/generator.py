"""Runs a data file's "message_generator": a command that writes serialized messages, each after its length."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

from loadgen.errors import LoadgenError
from loadgen.inputs import limits

_LENGTH_BYTES = 4
_FRAMING = f"Write each message after its length, which takes {_LENGTH_BYTES} bytes in the machine's byte order."


async def run_generator(command: str, timeout_s: float) -> bytes:
    """All that the command writes. As under perf_analyzer, a shell runs it, with our standard input and error."""
    try:
        # In a session of its own, so that whatever the shell has started can be ended with it. asyncio's own call
        # would end only the shell, if it were cancelled while it starts.
        process = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        raise LoadgenError(f"the message_generator cannot start: {error.strerror}.") from None
    assert process.stdout is not None
    output, code = bytearray(), None
    try:
        async with asyncio.timeout(timeout_s):
            while piece := await _read_pipe(process.stdout.fileno()):
                output += piece
                if len(output) > limits.REQUEST_BYTES:
                    raise LoadgenError(
                        f"the message_generator wrote more than {limits.REQUEST_BYTES:,} bytes.\n"
                        "It runs once, before the load, and must end after the messages of one call."
                    )
            code = await asyncio.to_thread(process.wait)
    except TimeoutError:
        raise LoadgenError(
            f"the message_generator did not end within {timeout_s:g} s.\n"
            "It runs once, before the load, and must end after the messages of one call. --timeout sets the wait."
        ) from None
    finally:
        if code is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        process.stdout.close()
    if code:
        how = f"exit code {code}" if code > 0 else f"signal {-code}"
        raise LoadgenError(f"the message_generator ended with {how}.\nRun it by itself in this folder, to see why.")
    return bytes(output)


async def _read_pipe(descriptor: int) -> bytes:
    """uvloop's pipe transport closes its descriptor twice, and by the second time another file may have the number."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
    return os.read(descriptor, 1 << 20)


def split_messages(output: bytes) -> tuple[list[bytes], int]:
    """The messages, and how many bytes are left over. As in perf_analyzer, a length of 0 ends the messages."""
    messages, end = list[bytes](), 0
    while end < len(output):
        start = end + _LENGTH_BYTES
        length = int.from_bytes(output[end:start], sys.byteorder)
        if start + length > len(output):
            raise LoadgenError(
                f"message {len(messages) + 1} of the message_generator is cut short: it would end at byte "
                f"{start + length:,}, of {len(output):,}.\n{_FRAMING} Write any other text to standard error."
            )
        end = start + length
        if not length:
            break
        messages.append(output[start:end])
    if not messages:
        raise LoadgenError(
            f'the message_generator gave no message.\n{_FRAMING} For an empty message, write "message": {{}} instead.'
        )
    return messages, len(output) - end
