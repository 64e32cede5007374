# From ratings to the leave-one-out sets of a next-item model. docs/next-item.md explains it.
inputs:
  ratings: data/ratings.csv
prepare:
  - k_core: {userId: 5, movieId: 5}
  - negatives: {user: userId, item: movieId, count: 99, label: label, copy: [timestamp], only: [valid, test]}
split:
  key: userId
  column: timestamp
  last: {valid: 1, test: 1}
features:
  - name: seen
    columns: [movieId]
    ops: [history: {key: userId, time: timestamp, length: 20, ties: order, where: label == 1}]
    keep: false
  - name: next
    columns: [movieId]
    keep: false
  - from: [next, seen]
    columns: [[movieId, movieId_history]]
    ops: [categorify]
  - columns: [label]
    tags: [target]
output:
  path: out
