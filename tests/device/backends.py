"""Back ends for the test device: real runners, whose launches wait in its queue."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tests.device.card import OnCard
from tiga.kernels.c.runner import CRunner
from tiga.kernels.runner import Allowance, Layout
from tiga.storage.memory.buffers import BufferManager


def late_c(card):
    """It tells the device what each launch touches, and holds the page to what Triton expects."""

    class LateC(CRunner):
        is_compiled_c = takes_any_offsets = False  # it is planned for as Triton is

        def start(self, workspace, allowance):
            assert isinstance(workspace.array(64, np.uint8), OnCard)
            self._scratch = BufferManager({}).workspace("the test's kernels")
            nbytes = self.scratch(self.kernel, self.layout, self.index_dtype).nbytes(1)
            super().start(self._scratch, Allowance(nbytes=nbytes))

        def launch(self, page):
            reads, writes = [], []

            def seen(into, tensor):
                if tensor is not None:
                    assert tensor.is_contiguous()
                    into.append(card.alias(tensor))
                    return into[-1]

            tile = page.tile and page.tile._replace(
                bounds=page.tile.bounds.copy(),
                states=[seen(writes, x) for x in page.tile.states],
            )
            late = replace(
                page,
                inputs=[seen(reads, x) for x in page.inputs],
                outputs=[seen(writes, x) for x in page.outputs],
                offsets=None if tile else seen(reads, page.offsets),
                columns=seen(reads, page.columns),
                positions=seen(reads, page.positions),
                tile=tile,
            )
            assert (page.degrees is None) == (self.layout is Layout.ROWS)
            card.queue("kernel", partial(self._run, late), reads, writes)

        def _run(self, page):
            if page.offsets is not None:
                degrees = np.diff(page.offsets)
                assert page.offsets.dtype == np.int64
                assert page.degrees.edges == degrees.sum()
                assert page.degrees.longest >= degrees.max(initial=0)
            super().launch(page)

        def totals(self):
            card.wait(card.record())
            return super().totals()

    return LateC


def late_triton(card):
    """The GPU's own runner, down to the addresses that it passes, in Triton's interpreter."""
    from tiga.kernels.triton.runner import InterpretedRunner

    class LateTriton(InterpretedRunner):
        def start(self, workspace, allowance):
            card.wait(card.record())  # it fills its scratch by Torch, which is at once here
            with torch._C.DisableTorchFunctionSubclass():
                super().start(workspace, allowance)

        def _submit(self, programs, arguments):
            card.queue("kernel", partial(super()._submit, programs, arguments), [], [])

        def totals(self):
            card.wait(card.record())
            with torch._C.DisableTorchFunctionSubclass():
                return super().totals()

    return LateTriton
