name: fashion_mnist

defaults:
  data: {type: "fashion:load", folder: /usr/share/datasets/fashion-mnist}
  model: {type: mlp, width: 256, depth: 2}
  trainer:
    epochs: 3
    batch_size: 128
    val_split: 0.1
    optimizer: {type: adamw, weight_decay: 0.05}
    scheduler: one_cycle        # its peak is the optimizer's lr
  objectives: {val_accuracy: max}

steps:
  - name: search
    type: search
    trials: 4
    sampler: grid
    space:
      trainer.optimizer.lr: {choice: [1e-3, 3e-3]}
      model.dropout: {choice: [0.1, 0.3]}

  - name: fully_train
    type: train
    trainer: {epochs: 20}

  - name: test
    type: evaluate
