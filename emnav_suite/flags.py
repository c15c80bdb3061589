"""Write settings as command-line flags."""

from emnav import format_flag


def format_cli_flags(values: dict[str, object]) -> list[str]:
    argv = []
    for name, value in values.items():
        argv.append(format_flag("no_" + name if value is False else name))
        if not isinstance(value, bool):
            argv.append(str(value))
    return argv
