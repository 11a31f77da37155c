"""Starts a worker, and speaks just enough of the Clockwork protocol to get outputs from it."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

REGISTER, LOAD, INFER, EVICT, ERROR = 1, 2, 3, 4, 100
# The `earliest` and `latest` of an action with no deadline, as fixed64 fields 4 and 5.
ANY_TIME = struct.pack("<BQBQ", 4 << 3 | 1, 0, 5 << 3 | 1, 2**64 - 1)


class Failed(Exception):
    """A check did not pass."""


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def numbers(first_field: int, *values: int) -> bytes:
    return b"".join(varint(field << 3) + varint(n) for field, n in enumerate(values, first_field))


def error_message(header: bytes) -> str:
    """An error result is three varint fields, the message, and two fixed64 fields."""
    varint_ends = [index for index, byte in enumerate(header) if byte < 128]
    return header[varint_ends[7] + 1 : -18].decode(errors="replace")


class Client:
    """Runs one action at a time, on GPU 0."""

    def __init__(self, address: str) -> None:
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)))
        self.results = self.socket.makefile("rb")

    def close(self) -> None:
        self.results.close()
        self.socket.close()

    def register(self, model: int, path: str, copies: int, max_batch: int) -> None:
        name = varint(3 << 3 | 2) + varint(len(path.encode())) + path.encode()
        limits = numbers(6, copies, max_batch, 2**63)
        self.ask(REGISTER, numbers(1, 0, model) + name + ANY_TIME + limits)

    def load(self, model: int) -> None:
        self.ask(LOAD, numbers(1, 0, model, 0) + ANY_TIME + numbers(6, 0))

    def evict(self, model: int) -> None:
        self.ask(EVICT, numbers(1, 0, model, 0) + ANY_TIME)

    def infer(self, model: int, batch: int, inputs: bytes) -> bytes:
        return self.ask(INFER, numbers(1, 0, model, 0) + ANY_TIME + numbers(6, 0, batch), inputs)

    def ask(self, kind: int, header: bytes, body: bytes = b"") -> bytes:
        preamble = struct.pack("<5Qq", len(header), len(body), kind, 0, 0, 2**63 - 1)
        self.socket.sendall(preamble + header + body)
        header_bytes, body_bytes, kind = struct.unpack_from("<3Q", self.read(48))
        header, body = self.read(header_bytes), self.read(body_bytes)
        if kind == ERROR:
            raise Failed(error_message(header))
        return body

    def read(self, count: int) -> bytes:
        data = self.results.read(count)
        if len(data) < count:
            raise Failed("the worker hung up")
        return data


@contextlib.contextmanager
def serving(command: list[str], log: Path, limit_s: float) -> Iterator[str]:
    """Gives the worker's address. Fails unless the worker then exits with 0, within the limit."""
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*command, "--listen", "127.0.0.1:0", "--until-stdin-closes"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )
    timed_out = threading.Event()

    def kill() -> None:
        timed_out.set()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    watchdog = threading.Timer(limit_s, kill)
    watchdog.daemon = True
    watchdog.start()
    try:
        lines = (line for line in process.stdout or [] if line.startswith("listening on "))
        if (line := next(lines, None)) is None:
            last_words = "".join(log.read_text().splitlines()[-1:])
            raise Failed(f"the worker did not start: {last_words}")
        yield line.split()[-1]
    finally:
        process.communicate()
        watchdog.cancel()
        if timed_out.is_set():
            raise Failed(f"not finished in {limit_s:.0f} s")
    if process.returncode != 0:
        raise Failed(f"exit status {process.returncode}")
