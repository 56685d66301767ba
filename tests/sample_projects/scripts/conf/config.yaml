defaults:
  - optim: plain
  - _self_

x: ???
epochs: 4
resume: null
hydra:
  job:
    chdir: true
