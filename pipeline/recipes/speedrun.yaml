# The lowest loss for the compute, in a model that exports as plain Qwen3. Set `size` and go.
size: 12  # layers; 12 has the blocks of GPT-2 124M
model: {arch: llama, qk_norm: true, init: induction, rope_base: 100000}
data:
  tokenizer: gpt2
  seq_len: 1024
  sources:
    - {dataset: HuggingFaceFW/fineweb-edu, subset: sample-100BT}
optim:
  name: muon
  betas: [0.9, 0.99]
  warmup: 20
  schedule: wsd
  decay_share: 0.6
  min_lr: 0
  groups:
    - {match: "embedding.*", lr_scale: 40, weight_decay: 0}  # it starts at 1, and not at 0.02
    - {match: "head.*", lr_scale: 2}  # also the rate of an embedding that is tied to the head
checkpoint: {every: 1000, minutes: 30}
eval: {every: 250, holdout: 0.01}
