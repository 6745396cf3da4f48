import pytest

from tests.robustness.fuzzers import FUZZERS, fuzz


@pytest.mark.parametrize("name", FUZZERS)
def test_a_quick_seeded_run(name):
    tried, accepted = fuzz(name, range(2000 if name == "scanner" else 200))
    # A fuzzer whose inputs all fail at the first check, or never fail, explores nothing.
    assert 0.02 < accepted / tried < 0.9
