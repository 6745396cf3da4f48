"""What each of two ranks checks. `test_ranks.py` starts it under torchrun."""

import warnings

import torch
import torch.distributed as dist

from tests.pyg.loaders.cases import NODES, plain
from tiga.pyg import LinkNeighborLoader, NeighborLoader
from tiga.pyg.loaders import ranks


def inputs(loader):
    batches = [batch.input_id.tolist() for batch in loader]
    assert len(batches) == len(loader)
    return [each for batch in batches for each in batch]


data, rank, everything = plain(), ranks.place_in_job().rank, list(range(NODES))
torch.manual_seed(rank)
warnings.simplefilter("error")

# Before there is a process group, the ranks meet through the launcher.
assert inputs(NeighborLoader(data, [1], batch_size=7)) == everything[rank::2]
dist.init_process_group("gloo")

# DistributedDataParallel needs as many steps on each rank, and one has 8 seeds to the other's 9.
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
loader = NeighborLoader(data, [2], torch.arange(17), batch_size=4, shuffle=True)
assert rank or len(loader) == 3
for batch in loader:
    model(batch.x).sum().backward()
assert sorted(inputs(loader)) == everything[rank:17:2]
assert inputs(LinkNeighborLoader(data, [1], batch_size=50)) == list(range(rank, data.num_edges, 2))
assert inputs(NeighborLoader(data, [1], batch_size=7, distributed=False)) == everything

# One rank evaluates, with a loader that both have made, one of its own, and one like an earlier.
for _ in range(2):
    assert inputs(NeighborLoader(data, [7], batch_size=9)) == everything[rank::2]
ranks.PATIENCE, loader = 0.1, NeighborLoader(data, [3], batch_size=9)
dist.barrier()
assert len(loader) == 3
if rank == 0:
    for each in (loader, *(NeighborLoader(data, [n], batch_size=9) for n in (4, 7))):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert inputs(each) == inputs(each) == everything
        assert len(caught) == 1 and "distributed=False" in str(caught[0].message)
dist.barrier()

# A script that splits its seeds keeps PyG's behaviour, and never waits.
ranks.PATIENCE = 600
assert len(inputs(NeighborLoader(data, [5], torch.arange(NODES)[rank::2], batch_size=3))) == 20
assert rank or inputs(NeighborLoader(data, [6], batch_size=9)) == everything
assert inputs(NeighborLoader(data, [6], batch_size=9, distributed=True)) == everything[rank::2]
dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} passed\n", end="")
