"""What to run: every table of both papers, as data."""

from emnav_suite.experiments import gridworld, navigation

DEFAULT_EXPERIMENTS = navigation.EXPERIMENTS | gridworld.EXPERIMENTS
EXTRA_EXPERIMENTS = navigation.EXTRA_EXPERIMENTS | gridworld.EXTRA_EXPERIMENTS
EXPERIMENTS = DEFAULT_EXPERIMENTS | EXTRA_EXPERIMENTS
