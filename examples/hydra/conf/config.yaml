defaults:
  - optim: adam
  - _self_

model:
  width: 32
points: 2000
epochs: 10
seed: 0
resume: null
