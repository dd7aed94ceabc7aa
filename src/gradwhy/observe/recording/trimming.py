"""Leave out of a saved run the source lines that no finding can quote."""

from msgspec import msgpack

from gradwhy.evidence import Evidence, Parameter, Site


def trimmed(evidence: Evidence) -> Evidence:
    """The line that built a weight, which is where a model is loaded, matters only if the weight has a symptom."""
    if any(optimizer.steps < 2 for optimizer in evidence.optimizers):
        return evidence  # the model may be one of many that are built in the loop
    evidence = msgpack.decode(msgpack.encode(evidence), type=Evidence)  # of one moment, for training goes on meanwhile
    suspect: set[tuple[int | None, str]] = set()  # modules, by model and path
    for parameter in evidence.parameters.values():
        if _is_healthy(parameter):
            parameter.built, parameter.placed = _bare(parameter.built), _bare(parameter.placed)
        else:
            path = parameter.path
            ends = (index for index, character in enumerate(f"{path}.") if character in ".[")
            suspect.update((parameter.model, path[:end]) for end in (0, *ends))
    for number, model in evidence.models.items():
        for path, site in model.modules.items():
            model.modules[path] = site if (number, path) in suspect else Site(site.file, site.line)
        model.built = model.built if (number, "") in suspect else _bare(model.built)
    return evidence


def _is_healthy(p: Parameter) -> bool:
    if p.registration not in ("registered", "free") or p.instances > 1 or p.retired or p.demanded or not p.trainable:
        return False
    symptoms = p.no_gradient, p.zero, p.unchanged, p.penalty_only, p.bypassed
    return p.moved > 0 and not any(streak.count for streak in symptoms)


def _bare(site: Site | None) -> Site | None:
    return site and Site(site.file, site.line)
