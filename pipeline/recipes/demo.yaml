# A small byte-level model on Python's standard library: two minutes on two cores, offline.
model: {arch: gpt, layers: 3, heads: 4, width: 128, bias: false, activation: gelu}
data:
  tokenizer: bytes
  seq_len: 64
  block_bytes: 1M
  sources:
    - {builtin: python-source, weight: 3}
    - {builtin: python-reference, weight: 1}
train: {steps: 1000, batch_size: 16}
optim: {lr: 3e-3, warmup: 50, betas: [0.9, 0.99]}
checkpoint: {every: 250}
eval: {every: 250, holdout: 0.05, max_tokens: 40k}
sample: {every: 500, prompts: ["def ", "The "], max_tokens: 56}
