mixture:
  web:
    data: [text/a.jsonl, text/b.jsonl.gz]
    split: train
    validation_share: 0.2
    weight: 0.7
  answers:
    data: answers.jsonl
    columns: {text: response}
    format: jsonl
    encoding: utf-8
    weight: 0.3
repeat: true
tokenizer: google-bert/bert-base-uncased
added_tokens: ["<new>"]
pad_token_id: 1
task:
  mlm: {mask_prob: 0.3, patterns: {token: 2, word: 1, span: 1, upper: 0.5, lower: 0.5}}
max_length: 32
overlong: truncate
layout: bucket
isolate: true
dense_mask: float32
position_offset: 2
batch_size: 4
padding_side: left
pad_to_multiple_of: 8
shuffle: true
seed: 7
shuffle_window: 2048
last_step: drop
on_error: skip
