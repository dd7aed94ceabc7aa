"""Start every trial from the same random state, also when the script sets none."""

import os
import random
import sys
from types import ModuleType

import wrapt


def fix() -> None:
    """Ranks differ from each other, as they would without a seed."""
    rank = os.environ.get("RANK", "")
    seed = int(rank) if rank.isdecimal() else 0
    entropy = random.Random(seed)

    def numpy(module: ModuleType) -> None:
        module.seed(seed)
        sys.modules["numpy.random.bit_generator"].randbits = entropy.getrandbits  # type: ignore[attr-defined]

    random.seed(seed)
    wrapt.register_post_import_hook(numpy, "numpy.random")
    wrapt.register_post_import_hook(lambda module: module.default_generator.manual_seed(seed), "torch")
    wrapt.register_post_import_hook(lambda module: module.cuda.manual_seed_all(seed), "torch")
    wrapt.register_post_import_hook(lambda module: module.random.seed(seed), "mxnet")
