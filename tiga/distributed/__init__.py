"""One program on several processes: who owns which rows, and how the others get them."""

from tiga.distributed.halo_maps import (
    HaloBuffer,
    HaloMap,
    collective_halo_maps,
    derive_halo_map,
    exchange_halo,
)
from tiga.distributed.placement import ByDestination, DeviceMesh, GraphPlacement
from tiga.distributed.runtime import DistributedRuntime
from tiga.distributed.transports import NeighborTransport

__all__ = [
    "ByDestination",
    "DeviceMesh",
    "DistributedRuntime",
    "GraphPlacement",
    "HaloBuffer",
    "HaloMap",
    "NeighborTransport",
    "collective_halo_maps",
    "derive_halo_map",
    "exchange_halo",
]
