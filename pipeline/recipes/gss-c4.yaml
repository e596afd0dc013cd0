# Gated state spaces, 708M parameters, on C4.
# The learning rate suits continuing from weights (init_from=FILE). From scratch, raise it.
model: {arch: gss, layers: 24, width: 1600, final_norm: true}
data:
  tokenizer: gpt2
  seq_len: 2048
  sources:
    - {dataset: allenai/c4, subset: en}
train: {steps: 100000, batch_size: 4, micro_batch: 1}
optim: {lr: 5e-6, warmup: 0, schedule: constant, clip: 1.0}
checkpoint: {every: 1000}
sample: {every: 1000}
