# GPT-2 124M on 10B tokens of FineWeb-Edu, with GPT-3's batch and learning rate for that size.
model: {arch: gpt, layers: 12, heads: 12, width: 768}
data:
  tokenizer: gpt2
  seq_len: 1024
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-10BT}
train: {tokens: 10B, batch_size: 512}
optim: {lr: 6e-4, min_lr: 6e-5, warmup: 700}
checkpoint: {every: 1000, minutes: 30}
eval: {every: 250, holdout: 0.01}
sample: {every: 1000}
