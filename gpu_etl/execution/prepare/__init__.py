"""Choosing the rows to train on: the steps of `prepare:`, which are also methods of Dataset."""
