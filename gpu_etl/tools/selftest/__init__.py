"""Checks of the engines, shipped so that whoever has a GPU can run them. `run.py` is the entry."""
