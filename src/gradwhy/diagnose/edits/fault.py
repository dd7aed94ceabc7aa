"""What an edit is given: one finding, its evidence, and the syntax trees at its lines."""

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gradwhy.diagnose.context import Context
from gradwhy.editing import tree
from gradwhy.editing.files import Splice, file_of, text
from gradwhy.editing.project import Project
from gradwhy.evidence import Optimizer, Parameter, Site
from gradwhy.findings import Finding
from gradwhy.text.syntax import name_of

LONGEST_QUOTE = 48


class Edit(NamedTuple):
    """One with no splices is a change that only the user can make."""

    what: str
    splices: list[Splice]
    is_second_guess: bool = False  # it is for a line that may be the cause, and may as well be meant


Edits = Iterator[Edit]


def edit(what: str, *splices: Splice) -> Edit:
    return Edit(what, list(splices))


def quoted(node: ast.AST, otherwise: str = "this") -> str:
    code = text(node)
    return f"`{code}`" if len(code) <= LONGEST_QUOTE and "\n" not in code else otherwise


class Fault:
    """`arguments` are those that the script was given."""

    def __init__(self, finding: Finding, context: Context, project: Project, arguments: list[str]) -> None:
        self.finding, self.context, self.project, self.arguments = finding, context, project, arguments
        self.evidence = context.evidence

    def at(self, site: Site | None) -> ast.AST | None:
        return self.project.at(site)

    @cached_property
    def related(self) -> list[ast.AST]:
        return list(filter(None, (self.at(mark.site) for mark in self.finding.related)))

    @cached_property
    def parameters(self) -> list[Parameter]:
        return self.context.named_in(self.finding)

    @cached_property
    def optimizer(self) -> Optimizer | None:
        """The one that the finding points at, or else the one that holds its parameters, or else the last to step."""
        sites = self.finding.sites
        optimizers = sorted(self.evidence.optimizers, key=lambda each: -each.time)
        named = (each for site in sites for each in optimizers if site and site in (each.built, each.step_site))
        holding = (each for p in self.parameters for each in reversed(self.context.holders(p)))
        return next((each for group in (named, holding, optimizers) for each in group), None)

    @property
    def built(self) -> ast.AST | None:
        """The call that builds the optimizer."""
        return self.at(self.optimizer.built) if self.optimizer else None

    @property
    def step(self) -> ast.AST | None:
        return self.at(self.optimizer.step_site) if self.optimizer else None

    @property
    def backward(self) -> ast.AST | None:
        own = next((p.backward for p in self.parameters if p.backward), None)
        return self.at((self.optimizer and self.optimizer.fed_by) or own or self.evidence.last_backward)

    def name_near(self, node: ast.AST, name: str) -> str | None:
        """How code beside this node refers to the object that the report calls `name`, as `self.net` for `net`."""
        last = name.rpartition(".")[2]
        for root in (tree.scope(node), tree.around(node, ast.ClassDef) or tree.scope(node)):
            kinds = ast.Name | ast.Attribute if root is tree.scope(node) else ast.Attribute
            found = [each for each in tree.find(root, ast.expr) if isinstance(each, kinds) and name_of(each) == last]
            found = [each for each in found if isinstance(each, ast.Attribute) or tree.scope(each) is root]
            if found := [each for each in found if not tree.full_name(each)]:
                return next((text(each) for each in found if text(each).endswith(name)), text(found[0]))
        top = (each for each in tree.find(file_of(node).tree, ast.Name) if tree.scope(each) is file_of(node).tree)
        known = tree.writes(tree.scope(node)) | {each.id for each in top}
        return name if name.partition(".")[0].partition("[")[0] in known else None

    def optimizer_near(self, node: ast.AST) -> str | None:
        step = self.step
        if step is not None and tree.scope(step) is tree.scope(node) and (stepped := stepped_by(step)):
            return text(stepped)
        variable = self.built and tree.target(self.built)
        names = [*([text(variable)] if variable else []), *([self.optimizer.name] if self.optimizer else [])]
        return next(filter(None, (self.name_near(node, name) for name in names)), None)

    def model_near(self, node: ast.AST) -> str | None:
        models = [p.model for p in (*self.parameters, *self.context.parameters) if p.model in self.evidence.models]
        return self.name_near(node, self.evidence.models[models[0] or 0].name) if models else None


def stepped_by(step: ast.AST) -> ast.expr | None:
    """`optimizer` from `optimizer.step()` or `scaler.step(optimizer)`."""
    if name_of(step) != "step":
        return None
    given = tree.argument(step, "optimizer", 0)
    return given if given and "scaler" in name_of(tree.owner(step)).lower() else tree.owner(step)
