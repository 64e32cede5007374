"""Locations on any store, scratch space, commits and manifests."""
