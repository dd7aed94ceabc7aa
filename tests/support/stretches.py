"""Changes to an observer that show its fast path at work, or take it away."""

import msgspec

from gradwhy.observe.torch import fast_path
from gradwhy.observe.torch.cycle import Update


def no_fast_path(observer):
    observer.fast_path.consider = lambda *_: None


def count_fast_steps(_):
    """It prints the number of updates in each stretch."""
    book = fast_path.book

    def counting(*arguments):
        *_, cycle, taken = arguments
        moves = (cycle[index % len(cycle)] for index in range(len(taken)))
        print(sum(isinstance(move, Update) and move.is_first for move in moves))
        book(*arguments)

    fast_path.book = counting


def summary(outcome):
    """All the evidence, but for what is no measurement. The fast path does not count a clipping that is in order."""
    ignored = ("file", "setup", "heartbeat", "order", "optimizer", "started", "job", "idle")
    ignored += ("id", "parameter", "weight")  # serial numbers

    def cleaned(value):
        if isinstance(value, dict):
            return {key: cleaned(part) for key, part in value.items() if key not in ignored}
        return list(map(cleaned, value)) if isinstance(value, list | tuple) else repr(value)

    processes = [
        each | {"parameters": [*each["parameters"].values()]} for each in msgspec.to_builtins(outcome.processes)
    ]
    return cleaned(processes), outcome.stdout, outcome.error
