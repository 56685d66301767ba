# Many named models in one step: two networks, on clean and on noisy digits, twice each.
name: zoo

defaults:
  trainer: {epochs: 15, batch_size: 64, optimizer: {type: adam, lr: 5e-3}}
  objectives: {val_accuracy: max}

steps:
  - name: zoo
    type: train
    repeats: 2
    units:
      - {name: linear-clean, model: "models:linear", data: "models:digits"}
      - {name: linear-noisy, model: "models:linear", data: {type: "models:digits", noise: 0.4}}
      # One lane: these run in order on one slot, as models too large to share a machine would.
      - {name: conv-clean, model: "models:conv", data: "models:digits", lane: large}
      - {name: conv-noisy, model: "models:conv", data: {type: "models:digits", noise: 0.4}, lane: large}
    export: {folder: "{local_base_path}/models", name: "{unit}-{repeat}"}

  - name: test
    type: evaluate
