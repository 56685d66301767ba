steps:
  - name: sweep
    type: search
    command:
      run: python train.py --seed {seed}
      checkpoint: last.pt              # what the script saves to resume from
      resume: --resume {checkpoint}    # the arguments that make it resume
      model: model.pt
    params: {epochs: 12}
    space:                             # the script gets --epochs=12 --lr=0.0013
      params.lr: {loguniform: [1e-4, 1e-1]}
    objectives: {val_loss: min}        # and prints "epoch 3/12  val_loss: 0.41"
    trials: 6
    sampler: auto
    pruner: auto

  - name: test
    type: evaluate
    command: python train.py --test {parent_model}
    objectives: {test_loss: min}
