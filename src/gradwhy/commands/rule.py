"""`gradwhy rule [CODE]`"""

import argparse
from typing import Any

from gradwhy import catalogue
from gradwhy.errors import InputError


def add_to(commands: Any) -> None:
    summary = "say what a finding means, with a bad and a good example"
    parser = commands.add_parser("rule", help=summary, description=summary)
    parser.add_argument("code", nargs="?", metavar="CODE", help="leave it out to list all codes")
    parser.set_defaults(command=_rule)


def _rule(options: argparse.Namespace) -> int:
    if options.code is None:
        for link, codes in catalogue.LINKS.items():
            width = max(map(len, codes))
            print(f"{link}:", *(f" {code:<{width}}  {catalogue.summary(code)}" for code in codes), sep="\n")
    elif options.code in catalogue.CODES:
        print(catalogue.as_text(options.code))
    else:
        raise InputError(catalogue.unknown_code(options.code))
    return 0
