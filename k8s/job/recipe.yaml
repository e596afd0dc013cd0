# `headrace recipes NAME` prints others. A run's name must be new in the bucket.
name: gpt2-124m
storage: s3://my-bucket/runs
model: {arch: gpt, layers: 12, heads: 12, width: 768}
data:
  tokenizer: gpt2
  seq_len: 1024
  actors: 4
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-10BT}
train: {tokens: 10B, batch_size: 512}
optim: {lr: 6e-4, min_lr: 6e-5, warmup: 700}
cluster: {workers: 8, device: cuda}
checkpoint: {every: 1000, minutes: 15}
eval: {every: 250, holdout: 0.01}
sample: {every: 1000}
