"""How ranks share a loader's inputs."""

import itertools
from collections import Counter

from tests.distributed.support import launch
from tiga.pyg.loaders.ranks import Place
from tiga.pyg.loaders.schedule import Schedule


def test_ranks_have_as_many_batches_and_lose_nothing():
    for count, size, ranks, drop_last in itertools.product(range(14), (1, 2, 5), (1, 2, 3), (0, 1)):
        plans = [Schedule(count, size, drop_last, Place(rank, ranks)) for rank in range(ranks)]
        epochs = [list(plan.batches(shuffle_key=7)) for plan in plans]
        assert {len(batches) for batches in epochs} == {len(plans[0])}
        batches = [batch.tolist() for batches in epochs for batch in batches]
        uses = Counter(each for batch in batches for each in batch)
        assert all((size if drop_last else 1) <= len(batch) <= size for batch in batches)
        assert count - len(uses) < size * ranks if drop_last else set(uses) == set(range(count))
        assert max(uses.values(), default=1) == 1 or count < len(batches)


def test_a_job_under_torchrun():
    ((code, output),) = launch("torch", 2, "-m", "tests.pyg.loaders.job")
    assert code == 0 and output.count(" passed") == 2, output
