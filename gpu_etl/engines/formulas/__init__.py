"""The expression language of Filter and Expression. Python's parser reads it, and only this folder gives it meaning."""
