"""Each use of a parameter in a forward pass, and the line that tells it from the others."""

from collections import defaultdict
from typing import Any, NamedTuple

from gradwhy.evidence import Site
from gradwhy.observe.source import sites
from gradwhy.observe.torch import private
from gradwhy.observe.torch.explain.origins import Origin, Origins
from gradwhy.observe.torch.explain.replay import Edge


class Use(NamedTuple):
    label: str
    site: Site | None
    edges: list[Edge]  # a node, and which of its inputs the parameter is; one op may read it through several


def find(nodes: list[Any], origins: Origins) -> dict[Any, list[Use]]:
    """For each leaf node, its uses in forward order."""
    readers: defaultdict[Any, list[Edge]] = defaultdict(list)
    for node in nodes:
        for slot, (child, _) in enumerate(node.next_functions):
            readers[child].append((node, slot))
    found = {}
    for leaf in (node for node in nodes if hasattr(node, "variable") and readers[node]):
        edges = []
        for edge in readers[leaf]:
            cached_cast = private.is_cast(edge[0]) and len(readers[edge[0]]) > 1  # autocast's
            edges += readers[edge[0]] if cached_cast else [edge]
        calls: dict[int, tuple[Origin | None, list[Edge]]] = {}
        for edge in sorted(edges, key=lambda edge: private.sequence_number(edge[0])):
            origin = origins.of(edge[0])
            calls.setdefault(id(origin or edge[0]), (origin, []))[1].append(edge)
        stacks = [origin.where.stack[::-1] if origin else [] for origin, _ in calls.values()]
        places = [position and sites.resolve(position) for position in sites.telling_positions(stacks)]
        found[leaf] = [
            Use(site.text if site else "a use that was not traced", site, edges)
            for site, (_, edges) in zip(places, calls.values(), strict=True)
        ]
    return found
