name: pausing
steps:
  - name: search
    type: search
    model: "net:model"
    data: "net:data"
    trainer: {epochs: 5, batch_size: 16, checkpoint_seconds: 0, scheduler: "net:Note"}
    sampler: grid
    pruner: {type: asha, pause: true}
    space: {trainer.optimizer.lr: {choice: [0.001, 0.1, 0.01]}}
