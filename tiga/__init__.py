"""Message passing on graphs larger than memory, inside a memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

from tiga import autograd, compiler, control, nn, runtime, stencil
from tiga.dtypes import (
    Device,
    DType,
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)
from tiga.dtypes import bool_ as bool
from tiga.graphs.graph import Graph, GraphSchema
from tiga.graphs.persistence import load, save
from tiga.messages.passing import MessagePassing
from tiga.messages.reducers import (
    MaxReducer,
    MeanReducer,
    MinReducer,
    OnlineSoftmaxItem,
    OnlineSoftmaxReducer,
    ProductReducer,
    Reducer,
    ReducerCall,
    SumReducer,
    max,
    mean,
    min,
    online_softmax,
    prod,
    sum,
)
from tiga.messages.variants import AnalysisFinding, CompiledVariant, MachineSchedule
from tiga.storage.memory.scope import ExecutionScope, execution
from tiga.tensors.control import repeat, while_loop
from tiga.tensors.creation import (
    arange,
    empty,
    from_disk,
    from_numpy,
    from_torch,
    full,
    ones,
    ones_like,
    open_array,
    tensor,
    zeros,
    zeros_like,
)
from tiga.tensors.functions import concat, maximum, minimum, where
from tiga.tensors.random import rand, randn
from tiga.tensors.tensor import Tensor

if TYPE_CHECKING:
    from tiga import algorithms, distributed, language, solvers, visualize
    from tiga.distributed import (
        ByDestination,
        DeviceMesh,
        DistributedRuntime,
        GraphPlacement,
        HaloBuffer,
        HaloMap,
        collective_halo_maps,
        derive_halo_map,
        exchange_halo,
    )
    from tiga.graphs.exporting.edges import export_edges
    from tiga.graphs.exporting.nodes import to_arrow
    from tiga.graphs.importing import import_edges
    from tiga.messages.edges import map_edges
    from tiga.messages.programs import GraphProgram, ProgramValue, program
    from tiga.messages.staging import jit
    from tiga.messages.traversing import traverse

__version__ = "0.1.0"

_LIBRARIES = ("algorithms", "distributed", "language", "solvers", "visualize")
_HOMES = {
    "export_edges": "graphs.exporting.edges",
    "to_arrow": "graphs.exporting.nodes",
    "import_edges": "graphs.importing",
    "map_edges": "messages.edges",
    "jit": "messages.staging",
    "traverse": "messages.traversing",
    **dict.fromkeys(("GraphProgram", "ProgramValue", "program"), "messages.programs"),
}


def __getattr__(name: str) -> Any:
    """What many programs never use is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'tiga' has no attribute {name!r}")
    if name in _LIBRARIES:
        return importlib.import_module(f"tiga.{name}")
    return getattr(importlib.import_module(f"tiga.{_HOMES.get(name, 'distributed')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "AnalysisFinding",
    "ByDestination",
    "CompiledVariant",
    "DType",
    "Device",
    "DeviceMesh",
    "DistributedRuntime",
    "ExecutionScope",
    "Graph",
    "GraphPlacement",
    "GraphProgram",
    "GraphSchema",
    "HaloBuffer",
    "HaloMap",
    "MachineSchedule",
    "MaxReducer",
    "MeanReducer",
    "MessagePassing",
    "MinReducer",
    "OnlineSoftmaxItem",
    "OnlineSoftmaxReducer",
    "ProductReducer",
    "ProgramValue",
    "Reducer",
    "ReducerCall",
    "SumReducer",
    "Tensor",
    "algorithms",
    "arange",
    "autograd",
    "bfloat16",
    "bool",
    "collective_halo_maps",
    "compiler",
    "complex64",
    "complex128",
    "concat",
    "control",
    "derive_halo_map",
    "distributed",
    "empty",
    "exchange_halo",
    "execution",
    "export_edges",
    "float16",
    "float32",
    "float64",
    "from_disk",
    "from_numpy",
    "from_torch",
    "full",
    "import_edges",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "language",
    "load",
    "map_edges",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "ones",
    "ones_like",
    "online_softmax",
    "open_array",
    "prod",
    "program",
    "rand",
    "randn",
    "repeat",
    "runtime",
    "save",
    "solvers",
    "stencil",
    "sum",
    "tensor",
    "to_arrow",
    "traverse",
    "uint8",
    "uint32",
    "visualize",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
