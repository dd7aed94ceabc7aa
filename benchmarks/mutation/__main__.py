"""Plant one fault at a time in a copy of a healthy program, and grade gradwhy's first alarm against it."""

import argparse
import contextlib
import importlib
import itertools
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import probes
import torch
from graphs import is_valid_design
from kinds import KINDS
from mend import PATCH_GRADES, mend
from runs import Program, run
from source import File

EXPLAINED_CRASH = "does not require grad"  # any other names its own line
GRADES = ("right", "missed", "valid design", "same weights", "crashed")


def mutants_of(program):
    """The kinds take turns, so that the first few mutants are a fair sample."""
    plain = run(program, {}, watched=False)
    if plain.error:
        sys.exit(f"the program itself fails: {plain.error}")
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        for name in plain.libraries:  # once, for all the forks
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    files = [File.read(program.folder, name) for name in dict.fromkeys(plain.files)]
    probed = run(program, {file.name: probes.instrumented(file) for file in files}, watched=False)
    if probed.error:
        sys.exit(f"the program fails when its expressions are wrapped: {probed.error}")
    by_kind = {}
    for file in files:
        file.facts = {span: fact for (name, span), fact in probed.facts.items() if name == file.name}
        for mutant in (mutant for kind in KINDS for mutant in kind(file)):
            by_kind.setdefault(mutant.kind, []).append(mutant)
    return [mutant for turn in itertools.zip_longest(*by_kind.values()) for mutant in turn if mutant], plain.graphs


def grade(program, mutant, original, graphs):
    files = {mutant.file: mutant.text}
    result = run(program, files, watched=True)
    if result.error and EXPLAINED_CRASH not in result.error:
        return "crashed", result
    if result.weights == original.weights:
        return "same weights", result
    if mutant.may_be_valid and not result.error:
        if is_valid_design(mutant.may_be_valid, graphs, run(program, files, watched=False).graphs):
            return "valid design", result
    code, file, line = result.alarms[0] if result.alarms else ("", "", 0)
    return "right" if code in mutant.codes and file == mutant.file and line in mutant.lines else "missed", result


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/mutation", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="what to copy; it holds the working folder")
    parser.add_argument("--steps", type=int, help="end each run after this many updates")
    parser.add_argument("--limit", type=int, help="try at most this many mutants")
    parser.add_argument("--only", action="append", metavar="NAME", help="try the mutant of this name alone")
    parser.add_argument("--fix", action="store_true", help="also let `gradwhy fix` mend each fault that is found")
    parser.add_argument("--json", type=Path, help="write each mutant's grade and report here")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not options.command or not all(Path(p).resolve().is_relative_to(folder) for p in (".", options.command[0])):
        parser.error("give a script, and a --folder that holds both it and the working folder")
    torch.set_num_threads(1)  # a fork cannot use its parent's thread pool
    program = Program(folder, Path.cwd().relative_to(folder), options.command, options.steps)
    mutants, graphs = mutants_of(program)
    original = run(program, {}, watched=True)
    if original.alarms:
        sys.exit(f"the unchanged program raises an alarm:\n{original.report}")
    if run(program, {}, watched=True).weights != original.weights:
        sys.exit("two runs of the unchanged program end with different weights, so no mutant can be told from it")
    rows = []
    for mutant in mutants[: options.limit]:
        name = f"{mutant.kind} at {mutant.file}:{mutant.line}"
        if name in (options.only or [name]):
            verdict, result = grade(program, mutant, original, graphs)
            first = "{} at {}:{}".format(*result.alarms[0]) if result.alarms else "no alarm"
            print(f"{verdict:<13} {name}: {result.error[:80] if verdict == 'crashed' else first}", flush=True)
            source = mutant.text.decode().splitlines()[mutant.line - 1].strip()
            row = {"name": name, "kind": mutant.kind, "source": source, "grade": verdict, "first": first}
            if options.fix and verdict == "right":
                row["patch"], row["diff"] = mend(program, mutant, result, original)
                print(f"{'':<13} {row['patch']}", flush=True)
            rows.append(row | {"report": result.report})
    counts = Counter(row["grade"] for row in rows)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in GRADES))
    if options.fix:
        print(", ".join(f"{sum(row.get('patch') == grade for row in rows)} {grade}" for grade in PATCH_GRADES))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
