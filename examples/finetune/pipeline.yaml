name: finetune
grace: 30                       # a step, and saving 1 GB, take longer than the default of 5 s

defaults:
  model:
    type: "transformers:AutoModelForCausalLM.from_pretrained"
    pretrained_model_name_or_path: distilbert/distilgpt2
  data: {type: "reference:load", tokenizer: distilbert/distilgpt2}
  trainer:
    loss: model
    max_steps: 45               # a small part of one epoch
    validate_steps: 5
    batch_size: 4
    optimizer: {type: adamw, weight_decay: 0.01}
    no_decay: true
    warmup: 0.1
    scheduler: cosine
    clip_norm: 1
    checkpoint_seconds: 60
    keep_checkpoints: false
  objectives: {val_loss: min}

steps:
  - name: search
    type: search
    sampler: grid
    space:
      trainer.optimizer.lr: {choice: [2e-4, 1e-5, 5e-5, 1e-3, 5e-3]}
    pruner: {type: asha, first_rung: 3}   # rungs count validations, so this is step 15

  - name: test
    type: evaluate
