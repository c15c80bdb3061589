"""Everything that is about many runs of emnav.py and gridworld.py, or about their data."""
