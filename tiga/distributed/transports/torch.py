"""`torch.distributed`: gloo between host buffers, and NCCL between device buffers."""

from __future__ import annotations

import atexit
import os
import time
from datetime import timedelta

from tiga.distributed.placement import check_rank
from tiga.distributed.transports import TIMEOUT, Messages, checked_timeout, lost, timed_out
from tiga.dtypes import Device, as_device
from tiga.extras import require


class TorchTransport:
    """A process group of its own, over the ranks of Torch's default group.

    If there is no default group yet, it starts one from the variables that `torchrun` sets.
    """

    _backend, _device = "gloo", "cpu"

    def __init__(
        self, *, rank: int | None = None, world_size: int | None = None, timeout: float = TIMEOUT
    ) -> None:
        self.timeout = checked_timeout(timeout)
        self._dist = dist = require("torch.distributed", f"the {self._backend} transport")
        if not dist.is_initialized():
            self._start(rank, world_size)
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        if rank not in (None, self.rank) or world_size not in (None, self.world_size):
            raise ValueError(
                f"torch.distributed has this process as rank {self.rank} of {self.world_size}, "
                f"not as rank {rank} of {world_size}"
            )
        self._group = dist.new_group(backend=self._backend, timeout=timedelta(seconds=self.timeout))

    def _start(self, rank: int | None, world_size: int | None) -> None:
        """The default group lasts until exit, since Torch cannot reliably start it twice."""
        dist, options = self._dist, {"rank": rank, "world_size": world_size}
        if rank is not None and world_size is not None:
            check_rank(rank, world_size)
        if world_size == 1:
            options |= {"rank": 0, "store": dist.HashStore()}
        elif "MASTER_ADDR" not in os.environ:
            raise RuntimeError(
                "start the program with torchrun, or call torch.distributed.init_process_group"
            )
        given = {name: value for name, value in options.items() if value is not None}
        dist.init_process_group(self._backend, timeout=timedelta(seconds=self.timeout), **given)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def exchange(self, sends: Messages, receives: Messages) -> None:
        import torch

        dist, started = self._dist, time.monotonic()
        hosts = {peer: torch.from_numpy(into) for peer, into in receives.items()}
        buffers = {peer: host.to(self._device) for peer, host in hosts.items()}
        operations = [dist.P2POp(dist.irecv, x, peer, self._group) for peer, x in buffers.items()]
        operations += [
            dist.P2POp(dist.isend, torch.from_numpy(data).to(self._device), peer, self._group)
            for peer, data in sends.items()
        ]
        try:
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            if time.monotonic() - started >= self.timeout:
                raise timed_out(self.rank, [*receives, *sends], self.timeout) from error
            raise lost(self.rank, [*receives, *sends]) from error
        for peer, host in hosts.items():
            host.copy_(buffers[peer])  # nothing to do if they are the same

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and self._dist.is_initialized():
            self._dist.destroy_process_group(group)


class NcclTransport(TorchTransport):
    """The same with NCCL, between buffers on this rank's `device`."""

    schedule = "device-direct-serialized"
    _backend = "nccl"

    def __init__(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | Device = "cuda:0",
        timeout: float = TIMEOUT,
        communicator_id: bytes | None = None,
        library: str | os.PathLike[str] | None = None,
    ) -> None:
        if communicator_id is not None or library is not None:
            raise ValueError(
                "'nccl' uses Torch's NCCL and its rendezvous, so it takes neither communicator_id "
                "nor library; start the program with torchrun, or set MASTER_ADDR and MASTER_PORT"
            )
        if as_device(device).type != "cuda":
            raise ValueError(f"'nccl' needs a CUDA device, not {device}; use 'torch' on a CPU")
        torch = require("torch", "the nccl transport")
        if not torch.cuda.is_available() or not torch.distributed.is_nccl_available():
            raise RuntimeError("'nccl' needs a CUDA device and a Torch with NCCL; use 'torch'")
        self._device = str(as_device(device))
        torch.cuda.set_device(self._device)
        super().__init__(rank=rank, world_size=world_size, timeout=timeout)
