"""What a rank can know by itself about data-parallel training. Ranks are compared later, from their files."""

import hashlib
import os
import sys
import time
import zlib
from typing import Any

import torch

from gradwhy.evidence import Site
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, private
from gradwhy.observe.trace.dataflow import Op

MAX_DIGESTS = 16
LONGEST_GAP = 128
FIRST_STEPS = 2  # whose gradients are compared
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT")


class Replicas(LoopPart, Collector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._forward: bool | None = None  # whether the wrapper's forward, if it ran, asked for a sync
        self._no_sync: CallStack | None = None
        self._digested = -1
        self._is_wrapped = self._averages = False

    def install(self) -> None:
        self._loop.guard.passing |= {self._forward_ran, self._entering_no_sync}
        self._loop.guard.wrap(torch.nn.parallel.DistributedDataParallel, "forward", after=self._forward_ran)
        self._loop.guard.wrap(torch.nn.parallel.DistributedDataParallel, "no_sync", self._entering_no_sync)
        self._loop.guard.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", after=self._wrapped)
        self._loop.guard.wrap(torch.nn.Module, private.MODULE_CAST, self._casting, unless=lambda: not self._is_wrapped)

    def _wrapped(self, *_: object) -> None:
        self._is_wrapped = True

    def _casting(self, *_: object, **__: object) -> None:
        self._evidence.moved_after_wrap, self._is_wrapped = sites.here().site(), False

    def quiet_updates(self) -> int:
        """Until the next digest."""
        step = self._evidence.steps
        if self._evidence.ranks < 2:
            return sys.maxsize
        return -step % _gap(step) * (step >= FIRST_STEPS)

    def optimizer_built(self) -> None:
        self._identify()

    def _identify(self) -> None:
        evidence, distributed = self._evidence, torch.distributed
        if evidence.rank is None and distributed.is_available() and distributed.is_initialized():
            evidence.rank, evidence.ranks = distributed.get_rank(), distributed.get_world_size()
            script = os.path.basename(sys.argv[0]) if sys.argv else ""
            job = " ".join([script, *(os.environ.get(name, "") for name in _JOB_VARIABLES)])
            evidence.job = hashlib.sha256(os.fsencode(job)).hexdigest()[:16]  # the environment stays out of run files
            evidence.started = time.time()

    def _entering_no_sync(self, *_: object) -> None:
        self._no_sync = sites.here()

    def _forward_ran(self, args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            if torch.is_grad_enabled():
                self._forward = bool(args[0].require_backward_grad_sync)
            if not self._evidence.replica_ranks:
                self._evidence.replica_ranks = tuple(torch.distributed.get_process_group_ranks(args[0].process_group))
        elif "Expected to have finished reduction" in str(error):
            self._loop.guard.do_first()  # the fast path has not said yet what was reached
            for tensor, weight in self._loop.registry.weights.items():
                missed = tensor.requires_grad and weight.reached_time < self._evidence.time
                weight.record.demanded = weight.record.replicated and missed

    def note_collective(self, operands: list[Op | None]) -> None:
        self._evidence.splits_model |= any(op and op.layered and op.numel > 1 for op in operands)

    def before_backward(self, backward: Backward) -> None:
        roots, where, traced = backward.roots, backward.where, backward.traced
        if self._loop.tracker.sampling:
            self._identify()
        evidence, forward, self._forward = self._evidence, self._forward, None
        if evidence.ranks < 2:
            return
        self._digest()
        self._averages = bool(forward)
        evidence.splits_model |= any(root.numel() > 1 for root in roots)  # a later stage sent it this gradient
        if forward:
            evidence.unsynced_at = evidence.no_sync_at = None
        elif forward is not None:
            evidence.unsynced_at, evidence.no_sync_at = where.site(), self._no_sync.site() if self._no_sync else None
        elif traced or evidence.unsynced_at is None:
            evidence.unsynced_at = self._bypass(where) or where.site()

    def after_backward(self, backward: Backward) -> None:
        if backward.loss is not None and self._evidence.ranks > 1:
            self._loop.blame.note_bypassed(backward.loss, thorough=backward.flow is not None)
        if self._averages and self._evidence.steps < FIRST_STEPS:
            for tensor, weight in backward.reached:
                if weight.record.replicated and tensor.grad is not None and (now := measure.fingerprint(tensor.grad)):
                    weight.record.gradient_digests[self._evidence.steps] = now.checksum & 0xFFFFFFFF

    def bring_up_to_date(self, final: bool) -> None:
        if final:
            self._digest(final)

    def _bypass(self, backward: CallStack) -> Site | None:
        """The call that ran the wrapped model directly, in the function that runs backward if it can be found there."""
        for op in self._loop.lineage.recent:
            if op.where and any(parent.weight and parent.weight.record.replicated for parent in op.parents):
                position = op.where.seen_from(backward)
                return sites.resolve(position) if position else None
        return None

    def _digest(self, final: bool = False) -> None:
        """On steps that every rank picks alike, whatever its own tracker is doing."""
        step = self._evidence.steps
        if self._evidence.ranks < 2 or not (final or (step > self._digested and step % _gap(step) == 0)):
            return
        self._digested = step
        pairs = [pair for pair in self._loop.registry.weights.items() if pair[1].held and not pair[1].record.sharded]
        values = self._loop.readings.ask("fingerprint", [tensor for tensor, _ in pairs])

        def note() -> None:
            for (_, weight), reading in zip(pairs, values, strict=True):
                if (now := reading.value) is not None:
                    digests = weight.record.digests
                    digests[step] = zlib.crc32(now.values.tobytes(), now.checksum & 0xFFFFFFFF)
                    if len(digests) > MAX_DIGESTS:
                        del digests[list(digests)[1]]  # the first shows whether they started alike

        self._loop.readings.then(note)


def _gap(step: int) -> int:
    return min(1 << max(step.bit_length() - 3, 0), LONGEST_GAP)
