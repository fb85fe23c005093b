"""Small real models with an encoder, and a training loop for them."""

import torch
from transformers import AutoConfig, AutoModelForMaskedLM, T5Config, T5ForConditionalGeneration


def tiny_encoder(kind, vocab_size, attention="sdpa"):
    """Its weights are large enough for every visible token to move the logits."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=vocab_size, initializer_range=0.2, **sizes)
    return AutoModelForMaskedLM.from_config(config, attn_implementation=attention).eval()


def tiny_t5():
    torch.manual_seed(0)
    config = T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config).eval()


def losses_while_training(model, dataset, epochs=40):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.05), []
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        for batch in dataset:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses
