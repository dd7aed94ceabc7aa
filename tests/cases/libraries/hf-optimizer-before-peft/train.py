import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

set_seed(34)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
accelerator = Accelerator(cpu=True)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model = get_peft_model(model, LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
model, optimizer = accelerator.prepare(model, optimizer)

model.train()
for epoch in range(5):
    for batch in tokens.split(16):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
