# From a shop's raw logs to the training set of a click model. docs/ranking.md explains it.
inputs:
  impressions: data/impressions
prepare:
  - explode: {columns: [item], position: position}
  - join: {table: data/clicks, on: [request, item], columns: [click], fill: {click: 0}}
  - join: {table: data/users, on: user, time: ts, time_ext: updated_at, columns: [taste]}
  - drop_duplicates: {on: [request, item]}
  - sample: {fraction: 0.25, where: click == 0, weight: weight, only: [train]}
split:
  column: ts
  boundaries: {valid: 2026-03-12}
features:
  # A click is logged up to two minutes late, so the model must not count on later ones.
  - name: user_rates
    columns: [click]
    ops: [rolling: {key: user, time: ts, windows: [1d, 7d], aggs: [count, mean], delay: 2m}]
    keep: false
  - name: item_rates
    columns: [click]
    ops: [rolling: {key: item, time: ts, windows: [7d], aggs: [count, mean], delay: 2m}]
    keep: false
  - name: idle
    columns: [ts]
    ops: [time_since: {key: user, where: click == 1, delay: 2m}]
    keep: false
  - from: [user_rates, item_rates, idle]
    ops: [fill_missing, log, normalize: {out_dtype: float32}]
  - name: clicked
    columns: [item]
    ops: [history: {key: user, time: ts, length: 20, where: click == 1, delay: 2m}]
    keep: false
  - name: shown
    columns: [item]
    keep: false
  - from: [shown, clicked]
    columns: [[item, item_history]]
    ops: [categorify]
  - columns: [taste, position]
    ops: [categorify]
  - columns: [weight]
  - columns: [click]
    tags: [target]
output:
  path: out
  shuffle: full
