"""What Torch's and NumPy's functions mean on Tiga's values, whether traced or whole.

The tensors know nothing of this package. Importing it tells them whom to ask.
"""

from tiga.interop import protocols
from tiga.interop.traced import TracedTensor
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import Trace

Trace.value_type = TracedTensor
Tensor._protocols = protocols
