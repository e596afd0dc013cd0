# Extends GPT-2 medium from 1,024 to 8,192 tokens of context, on the Pile.
init_from: openai-community/gpt2-medium
data:
  seq_len: 8192
  sources:
    - {dataset: EleutherAI/the_pile_deduplicated}
train:
  tokens: 1B
  batch_size: 32
  ramp: {start: 1, every: 500}
optim: {lr: 5e-6, warmup: 0, schedule: constant}
checkpoint: {every: 500}
sample: {every: 1000, count: 16}
