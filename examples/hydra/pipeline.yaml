# This example needs `pip install hydra-core`.
steps:
  - name: sweep
    type: search
    command:
      run: python train.py optim={params.optimizer} seed={seed}
      args: hydra                        # the script also gets optim.lr=0.013 model.width=16
      checkpoint: outputs/*/*/last.pt    # Hydra makes a new folder for each start
      resume: resume={checkpoint}
      model: outputs/*/*/model.pt
    space:
      params.optimizer: {choice: [adam, sgd]}
      params.optim.lr: {loguniform: [1e-3, 1e-1]}
      params.model.width: {choice: [16, 64]}
    objectives: {val_loss: min}
    trials: 6
    sampler: auto
    pruner: auto
