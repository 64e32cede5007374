"""What becomes of a plan's rows: Parquet files, frames, statistics or profiles."""
