name: folds
seed: 3

steps:
  - name: search
    type: search
    model: {type: "net:model", width: 4}
    data: "net:data"
    trainer: {epochs: 5, batch_size: 16, checkpoint_seconds: 0, callbacks: "net:Note"}
    folds: 2
    sampler: grid
    pruner: {type: asha, pause: true}
    space: {trainer.optimizer.lr: {choice: [0.1, 0.001]}}
  - {name: blend, type: ensemble}
