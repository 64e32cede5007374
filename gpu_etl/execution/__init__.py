"""Running plans: the executor, its nodes and sinks, checkpoints, and the passes of a fit."""
