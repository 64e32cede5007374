"""`gpu-etl init`: a first workflow file for some data."""
