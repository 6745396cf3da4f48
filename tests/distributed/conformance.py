"""What every transport must do. Each check runs on all ranks at once."""

import time

import numpy as np

import tiga as tg


def _others(transport):
    return [peer for peer in range(transport.world_size) if peer != transport.rank]


def _message(sender, receiver, size):
    return np.random.default_rng([sender, receiver, size]).integers(256, size=size, dtype=np.uint8)


def _swap(transport, size):
    """Every rank with every other at once. `size(sender, receiver)` gives a message's length."""
    me, others = transport.rank, _others(transport)
    receives = {peer: np.zeros(size(peer, me), np.uint8) for peer in others}
    transport.exchange({peer: _message(me, peer, size(me, peer)) for peer in others}, receives)
    for peer in others:
        np.testing.assert_array_equal(receives[peer], _message(peer, me, size(peer, me)))


def lengths_may_differ_by_direction(transport):
    _swap(transport, lambda sender, receiver: 1 + 7 * sender + receiver)


def messages_larger_than_any_socket_buffer_cross(transport):
    _swap(transport, lambda sender, receiver: (6 << 20) + sender)


def a_rank_may_have_nothing_to_say(transport):
    transport.exchange({}, {})
    if transport.rank == 0:
        transport.exchange({1: _message(0, 1, 5)}, {})
    elif transport.rank == 1:
        transport.exchange({}, {0: (into := np.zeros(5, np.uint8))})
        np.testing.assert_array_equal(into, _message(0, 1, 5))


def messages_keep_their_order_when_a_rank_is_late(transport):
    rank, size, into = transport.rank, transport.world_size, np.zeros(3, np.uint8)
    time.sleep(0.05 * rank)
    for turn in range(20):
        transport.exchange(
            {(rank + 1) % size: np.full(3, turn, np.uint8)}, {(rank - 1) % size: into}
        )
        assert into.tolist() == [turn] * 3


def halos_arrive_from_progress_threads_in_order(transport):
    nodes, ring = 7, [(node + step) % 7 for node in range(7) for step in (-1, 3)]
    halo = tg.collective_halo_maps(
        range(0, 15, 2), ring, num_entities=nodes, world_size=transport.world_size
    )[transport.rank]
    ids = np.arange(halo.owned_begin, halo.owned_end, dtype=np.int16)
    with tg.DistributedRuntime(transport, progress_threads=3) as runtime:
        started = [runtime.exchange_halo(halo, (ids * n).data, element_bytes=2) for n in range(5)]
        runtime.barrier()
        assert all(each.done() for each in started)
    direct = tg.exchange_halo(halo, (ids * 5).tobytes(), element_bytes=2, transport=transport)
    for n, buffer in enumerate([*(each.result() for each in started), direct]):
        assert buffer.ids == halo.ghost_ids and len(buffer.data) == halo.bytes_for(2) > 0
        assert [buffer.value_bytes(x) for x in buffer.ids] == [
            np.int16(x * n).tobytes() for x in buffer.ids
        ]


def a_silent_rank_is_a_timeout(transport):
    transport.timeout = 0.2
    if transport.rank == 0:
        try:
            transport.exchange({}, {1: np.zeros(1, np.uint8)})
        except TimeoutError as error:
            assert "for rank 1" in str(error)
        else:
            raise AssertionError("a message came from nowhere")


CHECKS = (
    lengths_may_differ_by_direction,
    messages_larger_than_any_socket_buffer_cross,
    a_rank_may_have_nothing_to_say,
    messages_keep_their_order_when_a_rank_is_late,
    halos_arrive_from_progress_threads_in_order,
    a_silent_rank_is_a_timeout,  # the last, since the transport is of no use afterwards
)
