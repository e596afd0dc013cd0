name: trial
storage: s3://headrace/runs
model: {arch: gpt, layers: 2, heads: 4, width: 64}
data:
  tokenizer: bytes
  seq_len: 64
  block_bytes: 500k
  sources:
    - {builtin: python-source}
train: {steps: 200, batch_size: 16}
optim: {lr: 3e-3, warmup: 20}
cluster: {workers: 2}
checkpoint: {every: 100}
eval: {every: 100, holdout: 0.05, max_tokens: 10k}
