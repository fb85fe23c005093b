# Three sources of compressed shards. The last fifth of the budget anneals on mathematics.
tokenizer: HuggingFaceTB/SmolLM2-135M
task: causal
layout: concat
max_length: 128
batch_size: 4
weight_by: tokens
repeat: true
max_tokens: 20_000
mixture:
  web:
    data: "examples/data/web/*.jsonl.gz"
    where: score >= 3 and language == 'en'
    keep: [id]
    weight: 0.7
  code:
    data: "examples/data/code/*.jsonl.zst"
    columns: {text: "# {{ path }}\n{{ content }}"}
    weight: 0.3
  math:
    data: "examples/data/math/*.jsonl.gz"
    weight: 0
stages:
  - after_tokens: 16_000
    ramp_tokens: 1_000
    weights: {web: 0.3, code: 0.1, math: 0.6}
