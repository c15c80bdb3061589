"""One module for each command of `python -m emnav_suite`."""
