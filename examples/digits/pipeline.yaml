name: digits
seed: 0

defaults:                      # merged under every step
  model: {type: "net:MLP", width: 128}
  data: {type: "net:load_digits"}
  trainer:
    epochs: 9
    batch_size: 64
    optimizer: {type: adam, lr: 1e-3}
  objectives: {val_accuracy: max}

steps:
  - name: search
    type: search
    trials: 24
    sampler: auto
    pruner: auto
    reproducible: 4            # the same decisions on any number of cores
    space:
      trainer.optimizer.lr: {loguniform: [1e-4, 1e-1]}
      model.width: {choice: [32, 64, 128]}
    keep: 3

  - name: fully_train          # a trial for each kept record of the step before, times repeats
    type: train
    trainer: {epochs: 30}
    repeats: 2

  - name: test                 # scores the weights of the step before on every split but train
    type: evaluate
