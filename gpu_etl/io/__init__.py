"""Sources and their partitions; output folders and their manifests."""
