steps:
  - name: fit
    type: train
    command: {run: python train.py, checkpoint: last.txt, resume: "{checkpoint}", model: last.txt}
    objectives: {loss: min}
