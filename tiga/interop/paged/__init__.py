"""Paged tensors: Torch tensors without storage, which stand for lazy Tiga values.

They work below Torch's autograd, which therefore records and differentiates them as it does any
tensor. Each of its operators only extends an expression, backward ones too. The expression runs
when an ordinary tensor is needed: a loss, a statistic, or the gradients of all parameters at once.

Importing this package imports Torch.
"""

from tiga.interop.paged import dispatch, functions
from tiga.interop.paged.calls import as_torch, program_results, results
from tiga.interop.paged.tensor import PagedTensor

PagedTensor.run_function = staticmethod(functions.run)
PagedTensor.run_operator = staticmethod(dispatch.run)

__all__ = ["PagedTensor", "as_torch", "program_results", "results"]
