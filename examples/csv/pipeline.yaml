# Tells three cultivars of wine apart by their chemistry. There is no Python file.
name: wine

defaults:
  data: {type: csv, path: wine.csv, target: cultivar, test_split: 0.2}
  model: {type: mlp, depth: 1}
  trainer:
    epochs: 30
    batch_size: 16
    metrics: [accuracy, f1]
    early_stopping: {patience: 5}

steps:
  - name: search
    type: search
    trials: 12
    folds: 5
    sampler: auto
    pruner: auto
    keep: 3
    space:
      trainer.optimizer.lr: {loguniform: [1e-3, 3e-2]}
      model.width: {choice: [16, 64]}
      model.dropout: {uniform: [0, 0.5]}

  - name: blend
    type: ensemble

  - name: test
    type: evaluate
