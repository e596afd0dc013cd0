# Teaches the model of gpt2-cosmopedia to chat, on SmolTalk.
init_from: runs/gpt2-cosmopedia
data:
  seq_len: 512
  sources:
    - {dataset: HuggingFaceTB/smoltalk, subset: all, format: chat}
train: {steps: 20000, batch_size: 8}
optim: {lr: 6e-5, min_lr: 6e-6, warmup: 1000}
checkpoint: {every: 500}
