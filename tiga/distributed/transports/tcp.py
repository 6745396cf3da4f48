"""Plain sockets between all pairs of ranks, with neither authentication nor encryption."""

from __future__ import annotations

import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import numpy as np

from tiga.distributed.placement import check_rank, is_count
from tiga.distributed.transports import (
    TIMEOUT,
    Messages,
    checked_timeout,
    lost,
    timed_out,
    wrong_length,
)
from tiga.dtypes import Array

_LOOPBACK = "127.0.0.1"
_MAGIC = b"tiga.tcp"
_HELLO = struct.Struct("<8sIIH")  # the magic, a rank, its world size and the port it listens on
_LENGTH = struct.Struct("<Q")
_ADDRESS = struct.Struct("<4sH")
_RETRY = 0.02  # seconds


class TcpTransport:
    """Rank 0 listens on `port`, and the others meet it at `host` and learn each other's addresses.

    Every rank listens on `bind`, and only until all are connected. Both default to loopback.
    """

    def __init__(
        self,
        *,
        rank: int,
        world_size: int,
        port: int,
        host: str | None = None,
        bind: str = "",
        timeout: float = TIMEOUT,
    ) -> None:
        check_rank(rank, world_size)
        if not is_count(port) or not 0 < port < 1 << 16:
            raise ValueError(f"port must be an integer from 1 to 65535, not {port!r}")
        self.rank, self.world_size, self.timeout = rank, world_size, checked_timeout(timeout)
        self._bind, self._deadline = bind, time.monotonic() + self.timeout
        self._sockets: dict[int, socket.socket] = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            # Rank 0 is reached first, or this rank's own listener might be given that port.
            first = undo.enter_context(self._dial(0, host or _LOOPBACK, port)) if rank else None
            address = (bind or _LOOPBACK, 0 if rank else port)
            with socket.create_server(address, backlog=world_size) as listener:
                self._hello = _HELLO.pack(_MAGIC, rank, world_size, listener.getsockname()[1])
                table = np.zeros((world_size, _ADDRESS.size), np.uint8)
                if first:
                    self._meet_lower_ranks(first, table)
                self._meet_higher_ranks(listener, table)
            if not rank:
                self.exchange(dict.fromkeys(self._sockets, table.reshape(-1)), {})
            undo.pop_all()

    def _meet_lower_ranks(self, first: socket.socket, addresses: Array) -> None:
        self._greet(first, {0})
        self.exchange({}, {0: addresses.reshape(-1)})
        for peer in range(1, self.rank):
            packed, port = _ADDRESS.unpack(addresses[peer].data)
            self._greet(self._dial(peer, socket.inet_ntoa(packed), port), {peer})

    def _meet_higher_ranks(self, listener: socket.socket, addresses: Array) -> None:
        while missing := set(range(self.world_size)) - {self.rank, *self._sockets}:
            try:
                listener.settimeout(self._time_left())
                connection, (host, _) = listener.accept()
            except TimeoutError:
                raise timed_out(self.rank, missing, self.timeout) from None
            with suppress(OSError):  # it was not a rank
                peer, port = self._greet(connection, missing)
                _ADDRESS.pack_into(addresses[peer].data, 0, socket.inet_aton(host), port)

    def _dial(self, peer: int, host: str, port: int) -> socket.socket:
        source = (self._bind, 0) if self._bind else None
        while True:
            try:
                connection = socket.create_connection((host, port), self._time_left(), source)
            except ConnectionRefusedError:  # it has not started yet
                time.sleep(_RETRY)
                continue
            except TimeoutError:
                raise TimeoutError(
                    f"rank {self.rank} did not reach rank {peer} at {host}:{port} in "
                    f"{self.timeout:g} s. Between machines, give each rank its address as bind"
                ) from None
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()  # TCP can connect a socket to itself while nothing listens

    def _greet(self, connection: socket.socket, expected: set[int]) -> tuple[int, int]:
        """Keep the connection if it is to one of these ranks. Returns that rank and its port."""
        with ExitStack() as undo:
            undo.enter_context(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(self._time_left())
            connection.sendall(self._hello)
            with connection.makefile("rb", _HELLO.size) as stream:
                hello = stream.read(_HELLO.size)
            if len(hello) < _HELLO.size or not hello.startswith(_MAGIC):
                raise ConnectionError("what answers at that host and port is not a rank of Tiga")
            _, peer, world_size, port = _HELLO.unpack(hello)
            if world_size != self.world_size or peer not in expected:
                raise ValueError(
                    f"rank {self.rank} of {self.world_size} met rank {peer} of {world_size}; "
                    "give all the same world_size, and each a rank of its own"
                )
            undo.pop_all()
        connection.setblocking(False)
        self._sockets[peer] = connection
        return peer, port

    def _time_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    def exchange(self, sends: Messages, receives: Messages) -> None:
        tasks = {(peer, select.POLLOUT): self._send(peer, data) for peer, data in sends.items()}
        tasks |= {(peer, select.POLLIN): self._receive(peer, x) for peer, x in receives.items()}
        while tasks := {key: task for key, task in tasks.items() if next(task, False)}:
            poll = select.poll()
            for peer, _ in tasks:
                events = (each for each in (select.POLLIN, select.POLLOUT) if (peer, each) in tasks)
                poll.register(self._sockets[peer], sum(events))
            if not poll.poll(min(1000 * self.timeout, (1 << 31) - 1)):
                raise timed_out(self.rank, (peer for peer, _ in tasks), self.timeout)

    def _send(self, peer: int, data: Array) -> Iterator[bool]:
        for part in (memoryview(_LENGTH.pack(data.nbytes)), data.data):
            yield from self._move(peer, self._sockets[peer].send, part)

    def _receive(self, peer: int, into: Array) -> Iterator[bool]:
        header = memoryview(bytearray(_LENGTH.size))
        yield from self._move(peer, self._sockets[peer].recv_into, header)
        if _LENGTH.unpack(header) != (into.nbytes,):
            raise wrong_length(peer, into.nbytes)
        yield from self._move(peer, self._sockets[peer].recv_into, into.data)

    def _move(
        self, peer: int, transfer: Callable[[memoryview], int], rest: memoryview
    ) -> Iterator[bool]:
        """Yields whenever the socket has to be waited for."""
        while rest:
            try:
                count = transfer(rest)
            except BlockingIOError:
                yield True
                continue
            except OSError as error:
                raise lost(self.rank, [peer]) from error
            if not count:
                raise lost(self.rank, [peer])
            rest = rest[count:]

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()
