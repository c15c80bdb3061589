"""Calling any of the three command lines within the test's own process."""


def capture_cli_error(capsys, main, *argv):
    """Return the one line with which `main` ends in status 2, whether it exits or returns the status."""
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in argv])
    except SystemExit as error:
        status = error.code
    assert status == 2
    [line] = capsys.readouterr().err.splitlines()
    return line
