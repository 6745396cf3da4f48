"""Message passing on graphs larger than memory, inside a memory budget."""

import importlib
from typing import Any

from tiga import algorithms, autograd, nn, runtime, stencil
from tiga.dtypes import (
    Device,
    DType,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int32,
    int64,
)
from tiga.dtypes import bool_ as bool
from tiga.graphs.graph import Graph, GraphSchema
from tiga.graphs.importing import import_edges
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
from tiga.storage.scope import ExecutionScope, execution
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
from tiga.tensors.tensor import Tensor

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "tiga.distributed": (
        "ByDestination DeviceMesh DistributedRuntime GraphPlacement HaloBuffer HaloMap "
        "collective_halo_maps derive_halo_map exchange_halo"
    ),
    "tiga.messages.programs": "GraphProgram ProgramValue program",
    "tiga.messages.staging": "jit",
    "tiga.tensors.control": "repeat while_loop",
}


def __getattr__(name: str) -> Any:
    if name in ("control", "distributed", "language", "solvers", "visualize"):
        return importlib.import_module(f"tiga.{name}")
    for module, names in _ON_FIRST_USE.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'tiga' has no attribute {name!r}")


__all__ = [
    "AnalysisFinding",
    "CompiledVariant",
    "DType",
    "Device",
    "ExecutionScope",
    "Graph",
    "GraphSchema",
    "MachineSchedule",
    "MaxReducer",
    "MeanReducer",
    "MessagePassing",
    "MinReducer",
    "OnlineSoftmaxItem",
    "OnlineSoftmaxReducer",
    "ProductReducer",
    "Reducer",
    "ReducerCall",
    "SumReducer",
    "Tensor",
    "algorithms",
    "arange",
    "autograd",
    "bool",
    "complex64",
    "complex128",
    "concat",
    "empty",
    "execution",
    "float16",
    "float32",
    "float64",
    "from_disk",
    "from_numpy",
    "from_torch",
    "full",
    "import_edges",
    "int32",
    "int64",
    "load",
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
    "runtime",
    "save",
    "stencil",
    "sum",
    "tensor",
    "where",
    "zeros",
    "zeros_like",
]
