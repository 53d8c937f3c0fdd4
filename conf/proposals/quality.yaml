defaults:
  - fast
  - _self_

mode: quality
limit: 10000
