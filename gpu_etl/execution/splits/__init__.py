"""Cutting a dataset into parts that share no row."""
