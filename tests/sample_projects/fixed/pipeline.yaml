# The fixed test pipeline: whatever happens to a run of it, the result must be the same.
name: fixed
seed: 7
node_timeout: 6

defaults:
  model: {type: "net:Net", width: 8}
  data: "net:blobs"
  trainer:
    epochs: 3
    batch_size: 32
    optimizer: {type: adam, lr: 1e-2}
    checkpoint_seconds: 0
  objectives: {val_loss: min}
  retries: 50

files: [data/centres.csv]

steps:
  - name: search
    type: search
    trials: 6
    space:
      trainer.optimizer.lr: {loguniform: [1e-3, 1e-1]}
      model.width: {choice: [4, 8, 16]}
    keep: 2

  - name: train
    type: train
    init: parent
    trainer: {epochs: 4}
    repeats: 2

  - name: test
    type: evaluate
