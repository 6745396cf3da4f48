"""What Torch's and NumPy's functions mean on Tiga's values, whether traced or whole."""

from tiga.interop.torch_functions import call
from tiga.interop.traced import TracedTensor
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import Trace

Trace.value_type = TracedTensor
Tensor._call_torch = staticmethod(call)
