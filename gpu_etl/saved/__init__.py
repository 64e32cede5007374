"""The saved workflow: a folder of JSON and Parquet."""
