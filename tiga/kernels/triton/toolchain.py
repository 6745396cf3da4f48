"""Rendered source to something that runs: through Triton's compiler, or in its interpreter."""

from __future__ import annotations

import hashlib
import linecache
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tiga.kernels.triton.interpreter import Interpreted
from tiga.kernels.triton.render import VECTOR_BYTES, Rendered

HOPPER = GPUTarget("cuda", 90, 32)
_STAGES = ("triton", "ttir", "ttgir", "llir", "ptx")

# Triton's interpreter replaces the functions of its language, for all threads, while it runs.
_language = threading.Lock()


class Program(Mapping[str, str]):
    """A kernel for one GPU, as a mapping to the text of each stage. It compiles on first use."""

    def __init__(self, rendered: Rendered, target: GPUTarget) -> None:
        self.rendered, self.target = rendered, target
        self._compiled: dict[bool, Any] = {}

    def __getitem__(self, stage: str) -> str:
        if stage not in _STAGES:
            raise KeyError(stage)
        return self.rendered.source if stage == "triton" else str(self.compiled().asm[stage])

    def __contains__(self, stage: object) -> bool:
        return stage in _STAGES

    def __iter__(self) -> Iterator[str]:
        return iter(_STAGES)

    def __len__(self) -> int:
        return len(_STAGES)

    def compiled(self, aligned: bool = True) -> Any:
        """With `aligned`, it reads and writes whole vectors where the rows allow that."""
        if aligned not in self._compiled:
            rendered = self.rendered
            hints = {
                (position,): [["tt.divisibility", VECTOR_BYTES]]
                for position, name in enumerate(rendered.signature)
                if aligned and name in rendered.vectors
            }
            options = {
                "num_warps": rendered.geometry.warps,
                "num_stages": 1,
                "enable_fp_fusion": False,  # an expression has the same bits in every kernel
                "enable_reflect_ftz": False,
            }
            with _language:
                source = ASTSource(self._function, rendered.signature, attrs=hints)
                self._compiled[aligned] = triton.compile(source, self.target, options)
        return self._compiled[aligned]

    def launch(self, programs: int, arguments: Mapping[str, float]) -> None:
        """Queue it on the current stream. An array is given by its address."""
        aligned = not any(arguments[name] % VECTOR_BYTES for name in self.rendered.vectors)
        self.compiled(aligned)[programs, 1, 1](*(arguments[x] for x in self.rendered.signature))

    def interpret(self, programs: int, arguments: Mapping[str, float]) -> None:
        with _language:
            self._interpreted(programs, arguments)

    @cached_property
    def _interpreted(self) -> Interpreted:
        return Interpreted(self._function, self.rendered.signature)

    @cached_property
    def _function(self) -> Any:
        source = self.rendered.source
        name = f"tiga_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Triton rereads
        namespace: dict[str, Any] = {"__name__": "tiga_kernel"}
        exec(compile(source, name, "exec"), namespace)
        return namespace["kernel"]
