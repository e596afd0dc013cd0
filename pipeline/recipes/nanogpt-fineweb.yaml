# A four-layer GPT on FineWeb-Edu.
model: {arch: gpt, layers: 4, heads: 4, width: 256}
data:
  tokenizer: gpt2
  seq_len: 256
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-10BT}
train: {steps: 5000, batch_size: 64}
optim: {lr: 6e-4, min_lr: 6e-5, warmup: 100}
cluster: {zero: 0}  # a step's kernels take less time than DeepSpeed's bookkeeping
checkpoint: {every: 500}
eval: {every: 250, holdout: 0.05, max_tokens: 500k}
