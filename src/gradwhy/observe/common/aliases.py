"""The evidence that something which shares a weight's memory was taken for a copy."""

from gradwhy.evidence import Alias, AliasUse, Evidence, Site
from gradwhy.observe import sites
from gradwhy.observe.common.registry import Weight

PILE = 3  # a variable that is assigned in a loop holds two for a moment
MAX_ALIASES = 20_000


def note_alias(evidence: Evidence, site: Site | None, use: AliasUse, weight: Weight) -> None:
    alias = next((alias for alias in evidence.aliases if alias.site == site), None)
    if alias is None:
        alias = Alias(site, use, None if use in ("piled", "shallow") else sites.here().site())
        evidence.aliases.append(alias)
    if weight.record.id not in alias.parameters and len(alias.parameters) < MAX_ALIASES:
        alias.parameters.append(weight.record.id)
