# Four sets in four shapes: OpenAI's messages, ShareGPT, Alpaca, and a table whose prompt is computed.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
task: sft
layout: pack
max_length: 256
batch_size: 2
mixture:
  chats: {data: examples/data/chats.jsonl, epochs: 1}
  days: {data: examples/data/days.jsonl, epochs: 2}
  spelling: {data: examples/data/spelling.json, epochs: 1}
  units:
    data: examples/data/units.csv
    columns:
      prompt: "How many {{ target }} are {{ amount }} {{ unit }}?"
      response: answer
    epochs: 0.5
