"""Small Torch calls that come again and again, as in training on a small graph.

Building, fusing and planning such a call take several times as long as its kernels. So once it has
come a few times it is bound, as a loop's body is, and later calls only bring their tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from tiga.compiler.ir import Node, Nodes, ordered
from tiga.compiler.message import Traversal
from tiga.dtypes import CPU
from tiga.graphs.graph import Graph
from tiga.kernels.backends import backend_settings
from tiga.messages.binding import Binding
from tiga.messages.templates import Template, functions_key
from tiga.paging.execution.realize import bytes_in
from tiga.paging.planning.tuning import tuning
from tiga.paging.planning.workload import Paging
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.tensors.tracing import torch_modes

if TYPE_CHECKING:
    from tiga.tensors.torch_regions import TorchRegions

_CALLS_BEFORE_BINDING = 3  # the layers of a model may call once each on a mini-batch
_MOST_FORMS = 32  # for one graph


class Repeat(NamedTuple):
    """A call that has been bound."""

    regions: TorchRegions
    template: Template
    graph: str  # as `explain()` describes it


_forms = WeakKeyDictionary[Graph, tuple[object, dict[Hashable, Repeat | int]]]()
"""For a graph's present relation: each form of call, as it is bound or as often as it has come."""


class Call(NamedTuple):
    """A call's distinct tensors, and all else that its plans depend on."""

    tensors: list[Any]
    key: Hashable
    forms: dict[Hashable, Repeat | int]

    @classmethod
    def of(cls, binding: Binding, paging: Paging) -> Call | None:
        """None unless its functions are pure and its fields are ordinary tensors on the CPU.

        Under a budget of the user's every call is planned, by what is free at that time.
        """
        graph, scope, torch = binding.graph, current_scope(), sys.modules.get("torch")
        if not torch or scope.explicit or graph.device is not CPU:
            return None
        places, tensors, key = dict[int, int](), list[Any](), list[Hashable]()
        for role, named in binding.fields.items():
            for name, x in named.items():
                if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
                    return None
                if (place := places.setdefault(id(x), len(tensors))) == len(tensors):
                    tensors.append(x)
                key += role, name, place, x.shape, x.dtype, x.is_cpu, x.requires_grad
        if not tensors or (functions := functions_key(binding)) is None:
            return None
        key += functions, paging, scope, torch_modes(CPU), backend_settings(), tuning.get()
        relation, known = graph.relation, _forms.get(graph)
        if known is None or known[0] is not relation:
            known = _forms[graph] = relation, {}
        return cls(tensors, tuple(key), known[1])

    def note(self, template: Template, traversal: Traversal, graph: Graph) -> None:
        """Count a call that was not bound, and bind it if it is small and has come often enough."""
        from tiga.tensors.torch_regions import TorchRegions

        if len(self.forms) >= _MOST_FORMS:
            self.forms.clear()
        if isinstance(calls := self.forms.get(self.key, 0), Repeat):
            return  # another thread has bound it
        self.forms[self.key], scope = calls + 1, current_scope()
        if calls + 1 != _CALLS_BEFORE_BINDING:
            return
        inputs = list(dict.fromkeys(template.fields))
        places = list(map(inputs.index, template.fields))

        def build(values: Sequence[Node], observer: object) -> Nodes:
            return template.on([values[each] for each in places], traversal, observer).roots

        nbytes = bytes_in(ordered(build(inputs, None))) or 0
        if nbytes <= shares.REPEATED_CALL(scope.memory.available()):
            regions = TorchRegions(build, inputs, scope)
            self.forms[self.key] = Repeat(regions, template, graph.explain())
