# For HugeCTR's Parquet reader.
version: 1
inputs:
  clicks: data/tsv/day_*.tsv
read:
  names: [label, I1..I13, C1..C26]
  dtypes: {C1..C26: hex}
split:
  fractions: {train: 0.9, valid: 0.1}
features:
  - columns: [C1..C26]
    ops:
      - categorify: {max_size: 10000000}
  - columns: [I1..I13]
    ops: [fill_missing, clip: {min_value: 0}, log]
  - columns: [label]
    tags: [target]
output:
  path: out-hugectr
  format: hugectr
  shuffle: full
