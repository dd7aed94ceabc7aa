import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, set_seed


def log_prob(model, ids):
    scores = model(input_ids=ids).logits[:, :-1].log_softmax(-1)
    return scores.gather(2, ids[:, 1:, None]).sum((1, 2))


set_seed(39)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
accelerator = Accelerator(cpu=True)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer = accelerator.prepare(model, optimizer)

for epoch in range(5):
    for chosen in tokens.split(16):
        rejected = chosen.flip(1)
        with torch.no_grad(), model.disable_adapter():
            reference = log_prob(model, chosen) - log_prob(model, rejected)
        margin = log_prob(model, chosen) - log_prob(model, rejected)
        loss = -F.logsigmoid(0.2 * (margin - reference)).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
