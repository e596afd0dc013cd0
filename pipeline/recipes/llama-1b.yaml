# A Llama of 1.1B parameters on 30B tokens of FineWeb-Edu.
model: {arch: llama, layers: 22, width: 2048, heads: 16, kv_heads: 4, mlp_width: 5632}
data:
  tokenizer: TinyLlama/TinyLlama_v1.1  # Llama 2's 32,000 tokens, with no licence to accept
  seq_len: 2048
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-100BT}
train: {tokens: 30B, batch_size: 512}
optim: {lr: 4e-4, min_lr: 4e-5, warmup: 2000}
guard: {spike: skip}
checkpoint: {every: 1000, minutes: 30, keep_every: 5000}
eval: {every: 500, holdout: 0.01}
sample: {every: 1000}
