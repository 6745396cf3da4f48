"""The tables of traced functions against Torch and NumPy: values, dtypes and gradients.

A result may differ from the library's only by being nearer to what the library gives in doubles.
"""

import itertools
import re
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional as F

import tiga as tg
from tests.interop import cases
from tests.messages.support import assert_same, normal, program
from tiga.compiler.autodiff import backpropagate
from tiga.compiler.ir import LEAF, argument, ordered
from tiga.compiler.kernel import DST
from tiga.compiler.rowwise import placeholder, traced_region
from tiga.dtypes import DTYPES, category, finfo
from tiga.interop import numpy_functions
from tiga.interop.torch_functions import FUNCTIONS, table
from tiga.interop.traced import TracedArray
from tiga.kernels.oracle import evaluate
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import Trace
from tiga.torch_tools import numpy_view, torch_view

pytestmark = pytest.mark.filterwarnings("ignore")

TORCH = [*cases.TORCH_BY_ELEMENT, *cases.TORCH_BY_ROW, *cases.TORCH_SCALED]
NUMPY = [*cases.NUMPY_BY_ELEMENT, *cases.NUMPY_BY_ROW, *cases.NUMPY_SCALED]
EXACT = {*cases.TORCH_BY_ELEMENT, *cases.NUMPY_BY_ELEMENT}
SCALED = {*cases.TORCH_SCALED, *cases.NUMPY_SCALED}
NAMES = {"torch": torch, "F": F, "np": np, "special": special, "inf": np.inf}
TOLERANCES = {"e": 2e-3, "E": 1.6e-2, "f": 2e-6, "d": 1e-13, "F": 1e-5, "D": 1e-13}
SUMS_OF_PRODUCTS = re.compile("sum|add.?[cmr]|prod|dot|cross|linear|@|mm|mv|matmul|batch|gru|alpha")
OVERFLOWS_IN_TORCH = re.compile(r"torch\.(remainder|fmod)|% 0\.5|[7V] % x|hardswish")
ORDINARY = 20  # rows, which come first


def special_values(dtype):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, -1, 2, -3, 7, 10, 100_000, limits.max // 8 + 2, limits.max, limits.min]
        return [x for x in values if limits.min <= x <= limits.max]
    limits = finfo(dtype)
    sizes = [0, 1, 0.1, 2.5, 9, 30, 1000, limits.smallest_subnormal, limits.eps, limits.max, np.inf]
    sizes += [4 * np.sqrt(limits.max), np.sqrt(limits.tiny) / 4]
    return [*sizes, *(-np.float64(size) for size in sizes), np.nan]


@cache
def inputs(name):
    """`x`, `y`, `W` and `V`: ordinary rows, kinks and ties, then all pairs of special values."""
    dtype, generator = DTYPES[name].dtype, np.random.default_rng(0)

    def ordinary(*shape):
        values = 2 * generator.standard_normal(shape)
        if dtype.kind == "c":
            return values + 1j * generator.standard_normal(shape)
        return values > 0 if dtype.kind == "b" else values

    fields = np.concatenate(
        [ordinary(2, 10, 6), generator.choice([0, 0.5, -0.5, 1, -1, 3, -3, 6], (2, 10, 6))], 1
    ).astype(dtype)
    if dtype.kind == "c":  # branch cuts and infinities of complex numbers are C's business
        fields = ordinary(2, ORDINARY, 6).astype(dtype)
    else:
        values = np.array(special_values(dtype), dtype)
        pairs = np.resize(np.array([*itertools.product(values, repeat=2)]), (126 * 6, 2))
        scaled = values[:, None] * generator.uniform(0.5, 1, (2, len(values), 6))
        fields = np.concatenate([fields, pairs.T.reshape(2, -1, 6), scaled.astype(dtype)], 1)
    parameters = ordinary(7, 6).astype(dtype)
    parameters[parameters == 0] = 1
    return *fields, parameters[:6], parameters[6]


@cache
def function_of(expression):
    return eval(f"lambda x, y, W, V: {expression}", NAMES)


def traced(expression, arrays, in_torch, cotangent=None):
    """The result for each row by the oracle, and with a cotangent the gradients of the fields."""
    x, y, *parameters = arrays
    trace, region = Trace(in_torch=in_torch), traced_region()
    stand_ins = [placeholder((6,), x.dtype, DST) for _ in "xy"]
    with trace.running("the case", len(x)):
        fields = map(wrap if in_torch else TracedArray, stand_ins)
        parameters = map(torch_view, parameters) if in_torch else parameters
        root = as_node(function_of(expression)(*fields, *parameters))
    given = {argument((6,), x.dtype, DST): array for array in (x, y)}
    for outer, inner in zip(stand_ins, given, strict=True):
        region.bind(outer, inner)
    roots = region.translate([root])
    if cotangent is not None:
        seed = argument(roots[0].shape, roots[0].dtype, DST)
        roots, given[seed] = backpropagate([(roots[0], seed)], list(given)), cotangent
    for (outer, _), inner in region.inputs.items():
        leaves = {n: Tensor(n).to_numpy()[None] for n in ordered([outer]) if n.op is LEAF}
        (given[inner],) = evaluate([outer], leaves, 1)
    return [root and evaluate([root], given, len(x))[0] for root in roots]


def eager(expression, arrays, in_torch, cotangent=None):
    if not in_torch:
        return [function_of(expression)(*arrays)]
    tensors = [torch_view(array.copy()).requires_grad_(cotangent is not None) for array in arrays]
    results = [function_of(expression)(*tensors)]
    if cotangent is not None:
        seed = torch_view(cotangent).to(results[0].dtype)
        results = torch.autograd.grad(results, tensors[:2], seed, materialize_grads=True)
    return [numpy_view(each.detach().resolve_conj()) for each in results]


def widened(arrays):
    return [
        x.astype(np.promote_types(x.dtype, "d")) if category(x.dtype) in "fc" else x for x in arrays
    ]


def assert_agree(actual, candidates, arrays, slack, skipped):
    """`slack` is the error allowed for cancellation, in units of the largest term of a row."""
    expected = candidates[0]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    agrees = (actual == expected) | skipped.reshape(-1, *[1] * (actual.ndim - 1))
    if category(actual.dtype) in "fc":
        tolerance = max(TOLERANCES.get(x.dtype.char, 0) for x in (actual, arrays[0]))
        terms = np.nan_to_num(abs(np.concatenate(arrays[:2], 1) * np.float64(1)), posinf=0).max(1)
        floor = finfo(actual.dtype).tiny + slack * tolerance * (1 + terms)
        floor = floor.reshape(-1, *[1] * (actual.ndim - 1))
        for each in candidates:
            agrees |= np.isclose(
                *widened([actual, each.astype(actual.dtype)]), tolerance, floor, True
            )
    first = tuple(np.argwhere(~agrees)[:1].ravel())
    if not agrees.all():
        x, y = (each[first[0]].tolist() for each in arrays[:2])
        raise AssertionError(f"{actual[first]} is not {expected[first]}, for x = {x} and y = {y}")


def with_defined_results(expression, arrays):
    """Without the integers for which the libraries raise or trap."""
    x, y, *parameters = arrays
    if category(x.dtype) == "i" and any(
        op in expression for op in ("//", "%", "div", "mod", "remain")
    ):
        x, y = (np.where((v == 0) | (v == np.iinfo(v.dtype).min), 5, v) for v in (x, y))
    if category(x.dtype) == "i" and ("pow" in expression or "reciprocal" in expression):
        x, y = np.where(x == 0, 1, x), abs(y % 70)
    return [x, y, *parameters]


def rows_beyond_the_library(expression, arrays):
    """Where the order of the terms decides what overflows, or no wider type says what is right."""
    dtype, sizes = arrays[0].dtype, abs(np.concatenate(arrays[:2], 1) * np.float64(1))
    if expression in SCALED:
        low, high = {"d": (1e-100, 1e100), "l": (0, 1e15)}.get(dtype.char, (0, 1e300))
    elif expression not in EXACT and SUMS_OF_PRODUCTS.search(expression):
        low, high = {"d": (1e-300, 1e150), "f": (0, 1e19), "E": (0, 1e19)}.get(
            dtype.char, (0, 1e300)
        )
    elif dtype.char == "d" and OVERFLOWS_IN_TORCH.search(expression):
        low, high = 1e-150, 1e150
    else:
        low, high = 0, np.inf
    return ((sizes > high) | ((sizes > 0) & (sizes < low))).any(1)


def compare(expression, dtype, in_torch):
    """Whether Tiga traces it. If the library has no answer there is nothing to compare."""
    arrays = with_defined_results(expression, inputs(dtype))
    try:
        (expected,) = eager(expression, arrays, in_torch)
    except (TypeError, ValueError, RuntimeError, IndexError, OverflowError):
        return False
    if expected.dtype.name not in DTYPES:
        return False
    try:
        (actual,) = traced(expression, arrays, in_torch)
    except ValueError as error:
        if "does not fit in" not in str(error) or arrays[0].dtype.name in ("int32", "int64"):
            raise
        return False  # Torch would wrap the number around
    except TypeError:  # a refusal, which only these may get
        assert arrays[0].dtype.kind in "bc" or re.search(r"^W\[|embedding", expression)
        return False
    exact = eager(expression, widened(arrays), in_torch)
    slack = 0 if expression in EXACT and arrays[0].dtype.kind != "c" else 8
    skipped = rows_beyond_the_library(expression, arrays)
    assert_agree(actual, [expected, *exact], arrays, slack, skipped)
    if in_torch and category(arrays[0].dtype) in "fc" and category(expected.dtype) in "fc":
        compare_gradients(expression, [x[:ORDINARY] for x in arrays], expected[:ORDINARY])
    return True


def compare_gradients(expression, arrays, result):
    cotangent = np.random.default_rng(1).uniform(0.5, 1, result.shape).astype(result.dtype)
    cotangent *= 1 - 0.5j if result.dtype.kind == "c" else 1
    actual = traced(expression, arrays, True, cotangent)
    try:
        expected = eager(expression, arrays, True, cotangent)
        exact = eager(expression, widened(arrays), True, cotangent)
    except RuntimeError as error:
        if "does not require grad" in str(error):
            assert not any(each is not None and np.nan_to_num(each).any() for each in actual)
        return
    for ours, *theirs in zip(actual, expected, exact, strict=True):
        ours = np.zeros_like(theirs[0]) if ours is None else ours
        # At a pole or outside the domain, there is no gradient to agree on.
        is_defined = np.isfinite(result).reshape(ORDINARY, -1).all(1) & np.isfinite(theirs[0]).all(
            1
        )
        narrowest = min(arrays[0], result, key=lambda x: finfo(x.dtype).bits).dtype
        slack = 8 * TOLERANCES[narrowest.char] / TOLERANCES[ours.dtype.char]
        slack = max(slack, 1e6 * ("hardsigmoid" in expression))  # Torch has 1/6 as a float
        assert_agree(ours, theirs, arrays, slack, ~is_defined)


@pytest.mark.parametrize(
    ("expression", "in_torch"), [*((x, True) for x in TORCH), *((x, False) for x in NUMPY)]
)
def test_each_dtype_at_ordinary_and_special_values(expression, in_torch):
    compared = []
    for dtype in [name for name in DTYPES if in_torch or name != "bfloat16"]:
        try:
            compared.append(compare(expression, dtype, in_torch))
        except AssertionError as error:
            raise AssertionError(f"{expression} in {dtype}: {error}") from error
    assert any(compared)


@pytest.mark.parametrize("expression", [x for x in TORCH if "W" in x or "V" in x])
def test_parameters_get_their_gradients_through_a_call(expression, oracle):
    x, y, *parameters = tensors = [normal(7, 6), normal(7, 6, seed=1), normal(6, 6), normal(6)]
    function, expected = function_of(expression), None
    with suppress(RuntimeError):
        expected = function(*tensors)
    if expected is not None and expected.is_floating_point() and "//" not in expression:
        layer = program(lambda src, dst, edge: function(src.x, dst.y, *parameters))
        actual = layer(graph=tg.Graph.regular(7, 1), src={"x": x}, dst={"y": y})
        assert_same(actual, expected, tensors, equal_nan=True)


def test_every_entry_of_the_tables_has_a_case(monkeypatch):
    used = set()

    def recording(entries, label):
        class Recording(dict):
            def __getitem__(self, name):
                used.add((label, name))
                return entries[name]

        return Recording(entries)

    tables = {
        (table, "FUNCTIONS"): FUNCTIONS,
        (numpy_functions, "FUNCTIONS"): numpy_functions.FUNCTIONS,
        (numpy_functions, "UFUNCS"): numpy_functions.UFUNCS,
    }
    for label, entries in tables.items():
        monkeypatch.setattr(*label, recording(entries, label))
    for expressions, in_torch in ((TORCH, True), (NUMPY, False)):
        for expression in expressions:
            with suppress(TypeError):
                dtype = "int64" if re.search("bitwise|invert", expression) else "float64"
                traced(expression, inputs(dtype), in_torch)
    missing = [name for label, x in tables.items() for name in x if (label, name) not in used]
    assert all(re.match("rand|bernoulli", name) for name in missing)  # they have no one answer
