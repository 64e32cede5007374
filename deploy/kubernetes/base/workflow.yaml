# Scratch space is in the output's bucket, so that a new pod finds the work of the last.
version: 1
inputs:
  train: s3://criteo/raw/day_*.gz
read:
  names: [label, I1..I13, C1..C26]
  dtypes: {C1..C26: hex, label: int32}
features:
  - columns: [C1..C26]
    ops:
      - categorify: {max_size: 10000000, dtype: int32}
  - columns: [I1..I13]
    ops:
      - fill_missing
      - clip: {min_value: 0}
      - normalize: {out_dtype: float32}
  - columns: [label]
    tags: [target]
output:
  path: s3://criteo/features
