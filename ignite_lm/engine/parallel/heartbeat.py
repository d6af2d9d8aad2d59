"""Noticing a rank that has gone without a word, as on a node that has lost its power or its network.

A collective cannot tell such a rank from one that is tokenizing. So rank 0 and each other rank send each
other zeros, and whoever hears none for a minute ends its process.

The sending is one system call that lasts for hours, since the receiver takes only a few kB a second. It so
goes on while a busy rank holds the GIL, and stops when the rank's process or its node does.
"""

import contextlib
import mmap
import os
import secrets
import selectors
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from ignite_lm import console

# Silence is counted in beats and not by the clock, so a job that is suspended as a whole goes on.
BEAT_SECONDS, SILENT_BEATS = 1.0, 60
_AFTER_CLOSING = 10  # beats, in which a rank that has exited is usually noticed in a collective
_FOR_A_RESCUE = 300  # beats, for a rank that knows of the failure and is saving what it has
_BUFFER, _ZEROS = 1 << 12, 1 << 28  # bytes
_GREETING = 256  # bytes: rank 0's token, a rank, and its host
_PATIENCE = 10  # seconds, for a connection and for the last words
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def exit_now(status: int) -> NoReturn:
    """An orderly exit would wait for the other ranks."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _shrink(connection: socket.socket) -> socket.socket:
    """What lies in the buffers would be heard after its sender had stopped."""
    for side in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, side, _BUFFER)
    return connection


def _send(connection: socket.socket, zeros: mmap.mmap) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection.sendall(zeros)


class Heartbeat:
    """This rank's connections. They are listened to only inside `watching`."""

    def __init__(self) -> None:
        self._names: dict[socket.socket, str] = {}
        self.failing = False  # the main thread has an error in hand, and will end by itself unless it hangs
        self._zeros = mmap.mmap(-1, _ZEROS, access=mmap.ACCESS_COPY)  # never written, so they take no memory

    def invite(self, ranks: int) -> list:
        """On rank 0. The result is for the others' `connect`."""
        host, self._token = os.environ.get("MASTER_ADDR") or socket.gethostname(), secrets.token_hex(16)
        if host in _LOOPBACK:
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        else:  # the name may be a loopback address here, and another one on the other nodes
            family, address = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET, ("", 0)
        both = family == socket.AF_INET6 and not address[0]
        self._server = _shrink(
            socket.create_server(address, family=family, backlog=ranks, dualstack_ipv6=both)
        )
        return [host, self._server.getsockname()[1], self._token, socket.gethostname()]

    def connect(self, rank: int, host: str, port: int, token: str, name: str) -> bool:
        with contextlib.suppress(OSError):
            for family, kind, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as connection:
                    _shrink(connection).settimeout(_PATIENCE)
                    connection.connect(address)
                    connection.sendall(f"{token}{rank} on {socket.gethostname()}".encode().ljust(_GREETING))
                    self._add(connection.dup(), f"0 on {name}")
                    return True
        return False

    def accept(self, count: int) -> None:
        """On rank 0, once `count` ranks have connected. The port is then closed."""
        self._server.settimeout(_PATIENCE)
        with self._server, contextlib.suppress(TimeoutError):
            while len(self._names) < count:
                with self._server.accept()[0] as connection, contextlib.suppress(OSError, ValueError):
                    connection.settimeout(_PATIENCE)
                    with connection.makefile("rb", buffering=0) as stream:
                        greeting = stream.read(_GREETING).decode()
                    if greeting.startswith(self._token):
                        self._add(connection.dup(), greeting.removeprefix(self._token).strip())

    def _add(self, connection: socket.socket, name: str) -> None:
        connection.setblocking(True)
        self._names[connection] = name
        threading.Thread(target=_send, args=(connection, self._zeros), daemon=True).start()

    def close(self) -> None:
        for connection in self._names:
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def watching(self, record: Callable[[str], None]) -> Iterator[None]:
        """If a rank is lost meanwhile, call `record` with the cause and end this process."""
        over, self.failing = threading.Event(), False
        listener = threading.Thread(target=self._listen, args=(over, record), daemon=True)
        listener.start()
        try:
            yield
        finally:
            over.set()
            listener.join()

    def _listen(self, over: threading.Event, record: Callable[[str], None]) -> None:
        left = dict.fromkeys(self._names, SILENT_BEATS)
        with selectors.DefaultSelector() as selector:
            for connection in left:
                selector.register(connection, selectors.EVENT_READ, connection)
            while left and not over.wait(BEAT_SECONDS):
                left = {connection: beats - 1 for connection, beats in left.items()}
                for connection in (key.data for key, _ in selector.select(0)):
                    heard = b""
                    with contextlib.suppress(OSError):
                        heard = connection.recv(_BUFFER * 16)
                    left[connection] = SILENT_BEATS if heard else min(left[connection], _AFTER_CLOSING)
                    if not heard:
                        selector.unregister(connection)
                if min(left.values()) <= -_FOR_A_RESCUE * self.failing:
                    # The ranks of a node fall silent within a few beats of each other.
                    lost = [each for each, beats in left.items() if beats <= SILENT_BEATS // 4]
                    closed = all(each not in selector.get_map() for each in lost)
                    _give_up([self._names[each] for each in lost], closed, record)


def _give_up(lost: Sequence[str], closed: bool, record: Callable[[str], None]) -> NoReturn:
    """From here, since the main thread is waiting in a collective that nothing can interrupt."""
    names = console.some(sorted(lost, key=lambda name: int(name.split()[0])), 8)
    why = (
        "its process has ended. See its own output for the cause"
        if closed
        else "no sign of life comes from there. Check that node and its network"
    )
    cause = f"Lost rank {names}: {why}, and run the command again to resume from the last checkpoint."
    recording = threading.Thread(target=record, args=(cause,), daemon=True)  # a disk may hang too
    with contextlib.suppress(OSError):
        os.write(2, f"Error: {console.printable(cause)}\n".encode())
    recording.start()
    recording.join(_PATIENCE)
    exit_now(1)
