defaults:
  - fast
  - _self_

mode: single
