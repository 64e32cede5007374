"""What happens to one value, written once in numba so that every device can compile it."""
