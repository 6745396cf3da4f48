"""`@tg.jit` against the same function run by Python on NumPy or Torch."""

import gc
import inspect
import math
import random
import runpy
import textwrap
import time
import traceback
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import assert_same, graph_named, normal, program
from tiga.compiler import dialects
from tiga.nests import leaves

pytestmark = pytest.mark.usefixtures("oracle")

GRAPH = graph_named("empty rows")
START = np.array([0.5, -1.25, 2.0])
RATE = 0.75
Pair = namedtuple("Pair", "position velocity")

spread = program(lambda src, dst, edge: src.x * edge.w)


def decay(x, count=4, *, rate=0.5):
    for _ in range(count):
        x = x * rate * RATE
    return x


def no_steps(x):
    for _ in range(5, 2):
        x = x + 1
    return x


def keeps_a_default(x, wanted=False):
    last = None
    for _ in range(2):
        x = x + 1
        if wanted:
            last = x
    return x if last is None else last


def assignments(x):
    a, b = x, x * 0
    for _ in range(6):
        a, b = a + b, a
        scaled: float = a * 0.1
        b = b - scaled
        b *= 0.5
    return a, b


def uses_the_index(x):
    for i in range(11, -4, -3):
        x = x + 0.1 * i + 1 / (i + 100) + i % 4 - i // 2 + 2.0**-i + (-1) ** abs(i)
    return x, i


def indexes_rows(x):
    total = x[0]
    for i in range(1, 3):
        total = total * 2 + x[i]
    return total


def carries_numbers(x):
    count, step, total, rows = 0, 1, 0, 0
    for _ in range(4):
        count += 2
        step /= 3
        total += (x * step).sum()
        rows = rows + x * count
    return count, step, total, rows


def first_assigned_inside(x):
    best = None
    for i in range(3):
        doubled = x * 2
        best = doubled.max() + i
        x = doubled + 1
    return doubled, best


def reuses_a_temporary(x):
    def total(values):
        t = values.sum()
        return t

    t = total(x)
    x = x + t
    for _ in range(2):
        t = x[:2]
        x = x + t.sum()
    for _ in range(2):
        t = x[:1]
        x = x * t
    return x


def nested(x):
    for i in range(3):
        y = x
        for j in range(2):
            y = y * 0.5 + i * j
            while abs(y).max() > 1:
                y = y / 2
        x = x + y
    return x, j


def breaks_early(x):
    for k in range(2, 50, 2):
        if x.max() > 30:
            break
        if k > 40 or not x.min() > -1000:
            break
        x = x * 2
    return x, k


def never_breaks(x):
    for k in range(3):  # noqa: B007
        if x.max() > 1e9:
            break
        x = x * 2
    return x, k


def converges(x, floor=None):
    error, steps, done = math.inf, 0, False
    while 1e-3 < error <= math.inf and not done and (floor is None or x.min() > floor):
        new = x / 2
        error = abs(new - x).max()
        x, steps = new, steps + 1
        done = steps >= 20
    return x, steps, done


def counts_down(x):
    left = 3
    while left:
        x, left = x * left, left - 1
    return x


def carries_structures(x):
    state, extras = Pair(x, x * 0), {"sum": 0.0, "name": "a"}
    for _ in range(3):
        state = Pair(state.position + state.velocity, state.velocity - state.position)
        fresh = {"name": "a"}
        fresh["sum"] = extras["sum"] + state.position.sum()
        extras = fresh
    return state, extras["sum"]


def has_helpers(x, damped=True):
    def current():
        return scale * sum(x * power for power in (1, 2))

    scale = 1.0
    for _ in range(3):
        scale = scale / 2
        if damped:  # noqa: SIM108
            x = current()
        else:
            x = x * 100
    return x


def inside_other_statements(x):
    try:
        with np.errstate(all="ignore"):
            for _ in range(2):
                for _ in range(2):
                    x = x * x
    finally:
        x = x + 1
    return x


@pytest.mark.parametrize(
    "function",
    [
        *(decay, no_steps, assignments, uses_the_index, indexes_rows, carries_numbers),
        *(first_assigned_inside, reuses_a_temporary, nested, breaks_early, never_breaks),
        *(converges, counts_down, carries_structures, has_helpers, inside_other_statements),
        keeps_a_default,
    ],
)
def test_a_staged_function_gives_what_python_gives(function):
    ours = leaves(tg.jit(function, max_iterations=100)(tg.from_numpy(START)))
    for actual, expected in zip(ours, leaves(function(START.copy())), strict=True):
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-13, strict=True)
    assert ("gf_control" in ours[0].mlir(verify=True)) == (function is not no_steps)


def test_numbers_take_the_precision_of_the_tensors_they_meet():
    @tg.jit
    def run(scalar, whole):
        step = 0.5
        for i in range(3):
            scalar, whole, step = scalar + step * i, whole + i, step / 2
        return scalar, whole, step, whole * step

    scalar, whole, step, product = run(tg.tensor(1.0), tg.tensor([1], dtype=tg.int32))
    assert (scalar.dtype, whole.dtype, product.dtype) == (tg.float32, tg.int32, tg.float32)
    assert (scalar.item(), whole.tolist(), f"{step:.4f}") == (1.5, [4], "0.0625")
    assert step == 0.0625 and not step > 1


def test_the_body_is_traced_once_and_the_ir_does_not_grow():
    traces = []

    @tg.jit
    def run(x, count):
        for i in range(count):
            traces.append(count)
            x = x * 0.5 + i
        return x

    short, long = (run(tg.ones(2), count).mlir() for count in (10, 10_000))
    assert traces == [10, 10_000]
    assert long.replace("10000", "10") == short


def test_the_bound_ends_a_while_loop():
    @tg.jit(max_iterations=5)
    def grow(x):
        while x > 0:
            x = x + 1
        return x

    assert grow(tg.tensor(1.0)).item() == 6
    assert "max_iterations = 5" in grow(tg.tensor(1.0)).mlir()


def test_signatures_closures_and_globals_stay_live(monkeypatch):
    staged, shift, calls = tg.jit(decay), 0, 0

    @tg.jit
    def shifted(x, *others, **named):
        """Its own words."""
        nonlocal calls
        calls += 1
        for _ in range(2):
            x = x + shift + sum(others) + sum(named.values())
        return shifted(x) if others else x

    shift = 100
    monkeypatch.setitem(globals(), "RATE", 2)
    assert staged(tg.ones(1), rate=1.5, count=2).tolist() == [9]
    assert inspect.signature(staged) == inspect.signature(decay)
    assert (shifted(tg.zeros(1), 1, 2, a=10).tolist(), calls) == ([426], 2)
    assert (shifted.__name__, shifted.__doc__) == ("shifted", "Its own words.")
    assert tg.jit(tg.program(staged))(tg.ones(1)).mlir() == staged(tg.ones(1)).mlir()


def test_methods():
    class Base:
        def step(self, x):
            return x + 1

    class Model(Base):
        __gain = 2

        def step(self, x):
            return x * 1000

        @tg.jit
        def run(self, x):
            for _ in range(2):
                __inner = super().step(x)
                x = __inner * self.__gain * Model.twice(1)
            return x, __inner

        @staticmethod
        @tg.jit
        def twice(value):
            return 2 * value

        def plain(self, x):
            for _ in range(2):
                x = self.step(x)
            return x

    assert [each.tolist() for each in Model().run(tg.zeros(1))] == [[20], [5]]
    assert "gf_control.repeat" in tg.jit(Model().plain)(tg.zeros(1)).mlir()


def diffuse(x, w):
    for i in range(5):
        x = (spread(GRAPH, src={"x": x}, dst={}, edge={"w": w}) / (i + 1)).tanh() + x
    return x, spread(GRAPH, src={"x": x}, dst={}, edge={"w": w})


def test_calls_in_a_loop_have_native_gradients(backend):
    x, w = normal(14), normal(30, seed=1)
    inputs = [tg.from_torch(each) for each in (x, w)]
    _, result = tg.jit(diffuse)(*inputs)
    found = tg.autograd.grad(result.sum(), inputs)
    for actual, expected in zip(
        found, torch.autograd.grad(diffuse(x, w)[1].sum(), [x, w]), strict=True
    ):
        np.testing.assert_allclose(actual, expected)
    for stage in ("domain", "fused", "task"):
        assert "gf_control.repeat" in result.ir(stage)
        dialects.verify(result.ir(stage))


def test_a_loop_carries_torch_tensors_and_their_gradients():
    x, w = normal(14), normal(30, seed=1)
    for ours, theirs in zip(tg.jit(diffuse)(x, w), diffuse(x, w), strict=True):
        assert_same(ours.materialize(), theirs, [x, w])
    assert_same(tg.jit(decay)(x).materialize(), decay(x), [x])


def test_a_torch_module_with_a_loop():
    class Propagate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(2, 2).double()
            self.w = torch.nn.Parameter(normal(30, 1))

        def forward(self, x):
            start, penalty = self.linear(x), 0
            for i in range(1, 4):
                penalty = penalty + (self.w / i).sum()
                x = self.linear(spread(GRAPH, {"x": x}, {}, {"w": self.w})).tanh() + start
            return x.log_softmax(dim=-1) + penalty

    model, x = Propagate(), normal(14, 2)
    assert_same(tg.jit(model.forward)(x).materialize(), model(x), [x, *model.parameters()])


def test_threads_may_stage_at_once_while_garbage_is_collected():
    def doubled(x):
        for _ in range(3):
            x = 2 * x
        return x

    def let_others_run(phase, info):
        time.sleep(1e-4)

    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            staged = list(pool.map(tg.jit, [doubled] * 8))
    finally:
        gc.callbacks.remove(let_others_run)
    assert [each(tg.ones(1)).tolist() for each in staged] == [[8]] * 8


def test_a_traceback_names_the_users_line():
    @tg.jit
    def run(x):
        for _ in range(2):
            x = x + 1
            x = x.reshape(7)
        return x

    with pytest.raises(ValueError, match="cannot reshape") as caught:
        run(tg.ones(2))
    frames = [x for x in traceback.extract_tb(caught.tb) if x.filename == __file__]
    assert [x.line for x in frames[1:]] == ["for _ in range(2):", "x = x.reshape(7)"]


LOOP = "for i in range(3):\n    "
# The line that each error must name is marked with "#".
REFUSED = {
    "continue": LOOP + "x = x + 1\n    continue #",
    "leading `if": LOOP + "x = x + 1\n    if x > 1:\n        break #",
    "a break that": LOOP + "if x > 1:\n        x = x + 1\n        break #",
    "while True": "while True: #\n    if x > 1:\n        break\n    x = x + 1",
    "not `for name in range": "for i in [1, 2]: #\n    x = x + i",
    "helper function": "for i, j in enumerate(range(3)): #\n    x = x + i",
    "Python's own range": "range = str\nfor i in range(3): #\n    x = x + 1",
    "with an else": "for i in range(3): #\n    x = x + 1\nelse:\n    x = x * 2",
    "loop with an else": "while x < 3: #\n    x = x + 1\nelse:\n    x = x * 2",
    "return inside": LOOP + "for j in range(2):\n        return x #",
    "yield inside": LOOP + "yield x #",
    "assignment in a loop's condition": "while (y := x) < 3: #\n    x = y + 1",
    "global or nonlocal": "global y\nfor i in range(3): #\n    y = x",
    "changing f.x": LOOP + "f.x = x #",
    "outer variables": "def bump():\n    nonlocal x\n    x += 1\n" + LOOP + "bump() #",
    r"next\(it\)": "it = iter([1, 2, 3])\n" + LOOP + "x = x + next(it) #",
    "into a list": "seen = []\nfor i in range(3): #\n    x = x + 1\n    seen.append(x)",
    "assigns no tensor": "for i in range(3): #\n    x + 1",
    "no truth value": LOOP + "if x > 0: #\n        x = x + 1",
    "cannot look": LOOP + "x = x + x.item() #",
    "cannot branch": LOOP + "if i % 2: #\n        x = x + 1",
    "index a list": LOOP + "x = x + [1, 2, 3][i] #",
    "without axes": "while x.reshape(1) < 3: #\n    x = x + 1",
    "bool tensor": LOOP + "if x: #\n        break\n    x = x + 1",
    r"shape \(\) before.*shape \(1,\) after": "for i in range(3): #\n    x = x.reshape(1)",
    "float32.*before.*float64.*after": "while x < 3: #\n    x = x.astype(tg.float64)",
    "length or keys": "x = [x]\nfor i in range(3): #\n    x = [*x, x[0]]",
    "only tensors": "y = None\nfor i in range(3): #\n    x, y = x if y is None else y, x",
}


def run_source(folder, body, decorator="tg.jit(max_iterations=9)"):
    path = folder / "job.py"
    body = textwrap.indent(body + "\nreturn x", "    ")
    path.write_text(f"import tiga as tg\n@{decorator}\ndef f(x):\n{body}\nf(tg.tensor(1.0))\n")
    runpy.run_path(str(path))


@pytest.mark.parametrize("complaint", REFUSED)
def test_what_cannot_be_staged_is_refused_with_its_line(tmp_path, complaint):
    body = REFUSED[complaint]
    line = 4 + body.partition("#")[0].count("\n")
    with pytest.raises((TypeError, ValueError), match=complaint) as caught:
        run_source(tmp_path, body)
    assert f'File "{tmp_path / "job.py"}", line {line}:' in str(caught.value)


def test_a_variable_that_no_step_assigned_has_no_value():
    @tg.jit(max_iterations=9)
    def halved(x):
        while x > 1:
            last, x = x * 3, x / 2
        return x, last

    start = tg.tensor(4.0, requires_grad=True)
    assert tg.autograd.grad(halved(start)[1], start).item() == 1.5
    x, last = halved(tg.tensor(0.5))
    assert x.item() == 0.5
    with pytest.raises(UnboundLocalError, match="last has no value"):
        last.item()


def test_random_draws_are_refused_since_all_steps_would_share_them():
    own, torchs = np.random.default_rng(0), torch.Generator()
    for body in [
        lambda x: x + random.random(),
        lambda x: x + own.random(),
        lambda x: x + tg.from_torch(torch.rand(1)),
        lambda x: x + tg.from_torch(torch.rand(1, generator=torchs)),
    ]:
        with pytest.raises(TypeError, match="same random values"):
            tg.repeat(tg.ones(1), body, iterations=3)

    @tg.jit
    def walk(x):
        for _ in range(3):
            x = x + own.normal()
        return x

    with pytest.raises(TypeError, match="same random values"):
        walk(tg.ones(1))


def test_a_while_loop_needs_a_bound(tmp_path):
    with pytest.raises(TypeError, match=r"max_iterations=.*\n.*job.py\", line 4"):
        run_source(tmp_path, "while x < 3:\n    x = x + 1", "tg.jit")
    with pytest.raises(ValueError, match="at least 0"):
        tg.jit(max_iterations=-1)
    for bound in (True, 2.5):
        with pytest.raises(TypeError, match="must be an integer"):
            tg.jit(max_iterations=bound)


def test_a_function_without_readable_source_is_sent_to_program():
    names = {}
    exec("def f(x): return x", names)
    for function in (names["f"], torch.no_grad()(decay), abs, 5):
        with pytest.raises(TypeError, match=r"@tg\.program"):
            tg.jit(function)
