"""Run the parts of a benchmark, and report whether each target was met."""

import argparse
import sys
import tempfile
from pathlib import Path


def verdict(target, met):
    """Print whether a target was met, and return `met`."""
    print(f"{'met   ' if met else 'MISSED'} {target}", flush=True)
    return met


def argument_parser(description):
    return argparse.ArgumentParser(
        sys.argv[0], description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parse_with_parts(parser, known):
    """Parse the command line. Its `names` are the parts to run, which by default are all."""
    choices = ", ".join(known)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"run only these, of: {choices}")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(known)):
        parser.error(f"unknown: {', '.join(unknown)}. Choose from: {choices}")
    args.names = args.names or list(known)
    return args


def run_chosen(parts, description):
    """Run the parts named on the command line, or all. Exit 1 if a target is missed.

    A part is a function that takes an empty folder and returns a list of verdicts.
    """
    outcomes = []
    for name in parse_with_parts(argument_parser(description), parts).names:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            outcomes += parts[name](Path(folder))
    sys.exit(not all(outcomes))
