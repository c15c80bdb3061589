"""Reproduce both papers: run their experiments and write the report. With no COMMAND, this is `all`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

COMMANDS = {
    "all": "commands.run_all",
    "report": "commands.report",
    "compare": "commands.compare",
    "messages": "commands.messages",
    "language": "commands.language",
    "plot": "commands.plot",
    "sweep": "commands.sweep",
    "score": "commands.score",
    "data": "commands.data",
    "bench": "commands.bench",
    "publish": "commands.publish",
    "job": "commands.job",
}


def run_command(argv: list[str]) -> int:
    # These take seconds to import, so they come after `main` has begun to catch Ctrl-C.
    from emnav_suite.arguments import Parser
    from emnav_suite.runs.papers import INPUT_ERRORS

    parser = Parser(prog="emnav-suite", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in argv[:1] if argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"emnav_suite.{COMMANDS[name]}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0].replace("%", "%%"),  # `help` is a format string
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(module=module)
        module.add_arguments(command)
    try:
        args, extra_args = parser.parse_known_args(argv)
        if extra_args and "extra_args" not in args:
            parser.error(f"unrecognized arguments: {' '.join(extra_args)}")
        args.extra_args = extra_args
        return args.module.run(args) or 0
    except INPUT_ERRORS as error:
        print(f"emnav-suite: {error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):  # torch raises RuntimeError
            raise
        print("emnav-suite: out of memory; try fewer --jobs, smaller sizes or another --device", file=sys.stderr)
    return 2


def main(argv: Sequence[object] | None = None) -> int:
    """Returns the exit status: 1 if a run failed, 2 for bad input, 130 if interrupted."""
    arguments = list(map(str, sys.argv[1:] if argv is None else argv))
    if not arguments or (arguments[0].startswith("--") and arguments[0] != "--help"):
        arguments.insert(0, "all")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows console cannot show every character
    try:
        return run_command(arguments)
    except KeyboardInterrupt:
        print("emnav-suite: interrupted; the same command resumes", file=sys.stderr)
        return 130


if __name__ == "__main__":
    # `python -m` puts the working directory first, where an edited emnav.py would be imported as ours.
    if not sys.flags.safe_path and Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]
    sys.exit(main())
