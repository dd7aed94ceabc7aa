"""What a rank can know by itself about data-parallel training. Ranks are compared later, from their files."""

import os
import sys
import time
import zlib

import torch

from gradwhy.evidence import Evidence, Site
from gradwhy.observe import sites
from gradwhy.observe.common.readings import Readings
from gradwhy.observe.common.registry import Registry
from gradwhy.observe.sites import Where
from gradwhy.observe.torch.lineage import TorchLineage

MAX_DIGESTS = 16
LONGEST_GAP = 128
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT")


class Replicas:
    def __init__(self, evidence: Evidence, registry: Registry, lineage: TorchLineage, readings: Readings) -> None:
        self._readings = readings
        self._evidence = evidence
        self._registry = registry
        self._lineage = lineage
        self._forward: bool | None = None  # whether the wrapper's forward, if it ran, asked for a sync
        self._no_sync: Where | None = None
        self._digested = -1

    def identify(self) -> None:
        evidence, distributed = self._evidence, torch.distributed
        if evidence.rank is None and distributed.is_available() and distributed.is_initialized():
            evidence.rank, evidence.ranks = distributed.get_rank(), distributed.get_world_size()
            script = os.path.basename(sys.argv[0]) if sys.argv else ""
            evidence.job = " ".join([script, *(os.environ.get(name, "") for name in _JOB_VARIABLES)])
            evidence.started = time.time()

    def no_sync(self, *_: object) -> None:
        self._no_sync = sites.here()

    def forward_ran(self, args: tuple[torch.nn.Module, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            if torch.is_grad_enabled():
                self._forward = bool(args[0].require_backward_grad_sync)
        elif "Expected to have finished reduction" in str(error):
            for tensor, weight in self._registry.weights.items():
                record = weight.record
                record.demanded = (
                    record.replicated and tensor.requires_grad and weight.reached_time < self._evidence.time
                )

    def before_backward(self, where: Where, traced: bool) -> None:
        evidence, forward, self._forward = self._evidence, self._forward, None
        if evidence.ranks < 2:
            return
        self.digest()
        if forward:
            evidence.unsynced_at = evidence.no_sync_at = None
        elif forward is not None:
            evidence.unsynced_at, evidence.no_sync_at = where.site(), self._no_sync.site() if self._no_sync else None
        elif traced or evidence.unsynced_at is None:
            evidence.unsynced_at = self._bypass(where) or where.site()

    def _bypass(self, backward: Where) -> Site | None:
        """The call that ran the wrapped model directly, in the function that runs backward if it can be found there."""
        functions = {id(code) for code, _ in backward.stack}
        for op in self._lineage.recent:
            if op.where and any(parent.weight and parent.weight.record.replicated for parent in op.parents):
                position = next((at for at in op.where.stack if id(at[0]) in functions), None)
                return sites.resolve(position) if position else None
        return None

    def digest(self, final: bool = False) -> None:
        """On steps that every rank picks alike, whatever its own pulse is doing."""
        step = self._evidence.steps
        gap = min(1 << max(step.bit_length() - 3, 0), LONGEST_GAP)
        if self._evidence.ranks < 2 or not (final or (step > self._digested and step % gap == 0)):
            return
        self._digested = step
        pairs = [pair for pair in self._registry.weights.items() if pair[1].held and not pair[1].record.sharded]
        values = self._readings.ask("fingerprint", [tensor for tensor, _ in pairs])

        def note() -> None:
            for (_, weight), reading in zip(pairs, values, strict=True):
                if (now := reading.value) is not None:
                    digests = weight.record.digests
                    digests[step] = zlib.crc32(now.values.tobytes(), now.checksum & 0xFFFFFFFF)
                    if len(digests) > MAX_DIGESTS:
                        del digests[list(digests)[1]]  # the first shows whether they started alike

        self._readings.then(note)
