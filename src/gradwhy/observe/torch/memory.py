"""Which lines hold how much memory for backward."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from gradwhy.evidence import Holder, Site
from gradwhy.observe.torch import measure, private

MAX_HOLDERS = 8


def holders(nodes: list[Any], site_of: Callable[[Any], Site | None]) -> list[Holder]:
    """A tensor that several ops saved counts for the first. Weights are there anyway, and do not count."""
    seen = {measure.address(node.variable) for node in nodes if hasattr(node, "variable")} | {0}
    sizes: Counter[Site | None] = Counter()
    tensors: Counter[Site | None] = Counter()
    for node in sorted(nodes, key=private.sequence_number):
        for tensor in private.held_tensors(node):
            address = tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
            if address not in seen and not isinstance(private.base_of(tensor), torch.nn.Parameter):
                seen.add(address)
                site = site_of(node)
                sizes[site] += tensor.untyped_storage().nbytes()
                tensors[site] += 1
    found = [Holder(site, size, tensors[site]) for site, size in sizes.most_common() if site is not None]
    rest = [*found[MAX_HOLDERS:], *([Holder(None, sizes[None], tensors[None])] if sizes[None] else [])]
    other = Holder(None, sum(holder.size for holder in rest), sum(holder.tensors for holder in rest))
    return found[:MAX_HOLDERS] + ([other] if rest else [])
