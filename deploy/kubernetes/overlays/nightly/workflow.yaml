version: 1
inputs:
  day: s3://criteo/logs/dt=${DATE}/
read:
  names: [label, I1..I13, C1..C26]
  dtypes: {C1..C26: hex, label: int32}
  require: _SUCCESS
fitted: s3://criteo/features/${PREV}/workflow
update: vocabulary
checks: {max_unknown_share: 0.5, max_null_increase: 0.1, max_psi: 0.25, min_rows: 1000}
output:
  path: s3://criteo/features/${DATE}
