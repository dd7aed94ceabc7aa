"""What cannot be run a second time without the user's program noticing."""

from typing import Any

from torch import nn

from gradwhy.observe.torch import private
from gradwhy.observe.torch.explain.origins import Origins
from gradwhy.observe.torch.nodes import is_custom


def find(nodes: list[Any], origins: Origins, modules: list[nn.Module]) -> tuple[dict[Any, str], bool]:
    """The nodes at which a replay has to stop, with what each is; and whether it runs checkpointed code again."""
    opaque, recomputes, hooked = {}, False, private.has_forward_hooks(modules)
    for node in nodes:
        home = private.function_of(node).__module__ if is_custom(node) else ""
        if node.name() == private.COMPILED_NODE:
            opaque[node] = "compiled code"
        elif is_custom(node) and "Checkpoint" in node.name():
            opaque[node] = "a reentrant checkpoint"
        elif home.startswith(("torch.distributed", "deepspeed", "fairscale")):
            opaque[node] = "sharded or communicating code"
        for hook in private.unpack_hooks(node):
            if not getattr(hook, "__module__", "").startswith("torch."):
                opaque[node] = "your saved-tensor hooks"
            elif "checkpoint" in hook.__module__:
                # A selective checkpoint hands out what it kept only once, and the user's own backward needs it.
                if hooked or origins.under_dispatch_mode or origins.of(node) is None:
                    opaque[node] = "a checkpoint that is selective, or has hooks"
                recomputes = True
    return opaque, recomputes
