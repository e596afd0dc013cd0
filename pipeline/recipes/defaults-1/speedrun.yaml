# The lowest loss for the time spent: Llama with QK-norm, trained by Muon. Set `size` and go.
size: 12  # layers; 12 is about GPT-2 124M
model: {arch: llama, qk_norm: true, tie_embeddings: true}
data:
  tokenizer: gpt2
  seq_len: 1024
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-100BT}
optim: {name: muon, warmup: 20, schedule: wsd, decay_share: 0.6, min_lr: 0, betas: [0.9, 0.99]}
checkpoint: {every: 1000, minutes: 30}
eval: {every: 250, holdout: 0.01}
