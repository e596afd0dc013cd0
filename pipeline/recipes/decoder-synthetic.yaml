# A two-layer Llama on random tokens, to try out a CPU, a GPU or XLA (cluster.device=xla).
model: {arch: llama, layers: 2, width: 1024, heads: 8, kv_heads: 4, mlp_width: 32768}
data:
  tokenizer: ids:3200
  seq_len: 512
  sources:
    - {synthetic: true}
train: {steps: 200, batch_size: 16}
optim: {lr: 1e-4, warmup: 0, schedule: constant, weight_decay: 0}
cluster: {zero: 0}  # the one engine that all three devices have
