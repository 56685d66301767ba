name: stored
seed: 3

defaults:
  model: {type: "net:model", width: 4}
  data: "net:data"
  trainer:
    epochs: 2
    batch_size: 16
    optimizer: {type: sgd, lr: 0.1, momentum: 0.9}
    checkpoint_seconds: 0
    callbacks: "net:Note"

steps:
  - name: search
    type: search
    trials: 2
    space: {trainer.optimizer.lr: {loguniform: [0.01, 0.2]}}

  - name: fit
    type: train
    init: parent
    units:
      - {name: trainer, trainer: {epochs: 6, weights: last}}
      - {name: function, function: "net:own_loop", params: {epochs: 6}}

  - {name: test, type: evaluate, from: search}
