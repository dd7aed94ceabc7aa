import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

set_seed(37)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
tokens[:, 0], tokens[:, 4] = 24, 25
accelerator = Accelerator(cpu=True)
model = LlamaForCausalLM(config)
model.resize_token_embeddings(26, mean_resizing=False)
model.requires_grad_(False)
table = model.get_input_embeddings().requires_grad_(True)
original = table.weight.detach().clone()
optimizer = torch.optim.AdamW(table.parameters(), lr=2e-2)
model, optimizer = accelerator.prepare(model, optimizer)

model.train()
for epoch in range(5):
    for batch in tokens.split(16):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            table.weight[:24] = original[:24]

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
