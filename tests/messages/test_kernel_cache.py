"""A kernel is reused only for a trace that means the same."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tiga as tg
from tiga.compiler.ir import TRACED_ROWS
from tiga.messages import capture

LOOPS = tg.Graph.from_csr(np.arange(4), np.arange(3))
X, Y = np.arange(1.0, 7).reshape(3, 2), np.arange(7.0, 13).reshape(3, 2)


def run(function, reducer=None, **fields):
    class Program(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return function(src)

    program = Program()
    program.reducer = reducer or tg.sum()
    return program(LOOPS, fields or {"x": X, "y": Y}, {}).to_numpy()


def test_the_same_trace_is_translated_once_and_reads_the_new_values(monkeypatch):
    def scaled(by, x):
        return run(lambda src: (src.x + 17) * by, x=x)

    assert_array_equal(scaled(X[0], X), (X + 17) * X[0])
    monkeypatch.setattr(capture, "_kernel", lambda *_: pytest.fail("it was translated again"))
    assert_array_equal(scaled(Y[1], Y), (Y + 17) * Y[1])


def test_traces_that_differ_in_one_thing():
    for number in (2.0, 3.0):
        assert_array_equal(run(lambda src, number=number: src.x * number), X * number)
    for zero in (0.0, -0.0):
        found = run(lambda src, zero=zero: src.x / zero, tg.max())
        assert_array_equal(found, np.full((3, 2), np.copysign(np.inf, zero)))
    assert_array_equal(run(lambda src: src.x - src.y), X - Y)
    assert_array_equal(run(lambda src: src.y - src.x), Y - X)
    assert_array_equal(run(lambda src: src.x - src.x), X - X)
    assert_array_equal(run(lambda src: src.x - src.y, y=Y, x=X), X - Y)
    for column in (0, 1):
        assert_array_equal(run(lambda src, column=column: src.x[:, column]), X[:, column])


def test_one_outer_value_twice_and_then_two():
    a, b = tg.from_numpy(X[0]), tg.from_numpy(Y[0])
    assert_array_equal(run(lambda src: src.x * a + a), X * X[0] + X[0])
    assert_array_equal(run(lambda src: src.x * a + b), X * X[0] + Y[0])


def test_an_outer_value_may_be_computed_from_as_many_rows_as_a_placeholder_has():
    for value in (1.0, 2.0):
        total = tg.from_numpy(np.full(TRACED_ROWS, value)).sum()
        assert_array_equal(run(lambda src, total=total: src.x * total), X * value * TRACED_ROWS)
