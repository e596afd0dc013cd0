# GPT-2 124M on Cosmopedia's synthetic textbooks, in small steps.
model: {arch: gpt, layers: 12, heads: 12, width: 768}
data:
  tokenizer: gpt2
  seq_len: 512
  sources:
    - {dataset: HuggingFaceTB/smollm-corpus, subset: cosmopedia-v2}
train: {steps: 20000, batch_size: 8}
optim: {lr: 6e-4, min_lr: 6e-5, warmup: 1000}
checkpoint: {every: 500}
