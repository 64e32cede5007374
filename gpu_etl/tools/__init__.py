"""The commands that run no job: init, inspect, verify, doctor and selftest."""
