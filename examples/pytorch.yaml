# For gpu_etl.torch. After it: python examples/train_dlrm.py examples/out-pytorch
# Or, for TorchRec's DLRM: python examples/train_torchrec.py examples/out-pytorch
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
    ops: [fill_missing, clip: {min_value: 0}, log, normalize: {out_dtype: float32}]
  - columns: [label]
    tags: [target]
output:
  path: out-pytorch
  format: parquet
  shuffle: full
