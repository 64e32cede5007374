"""Where rows come from: files of each format and frames, cut into partitions."""
