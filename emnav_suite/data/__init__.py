"""Fetching Matterport3D's graphs and episodes, and making feature files."""
