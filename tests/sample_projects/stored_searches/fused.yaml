name: fused
steps:
  - name: search
    type: search
    model: "net:model"
    data: "net:data"
    trainer: {fuse: 2, epochs: 5, batch_size: 16, checkpoint_seconds: 0, scheduler: "net:Note"}
    sampler: grid
    space: {trainer.optimizer.lr: {choice: [0.1, 0.01]}}
    keep: all
