import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from transformers import LlamaConfig, LlamaModel, set_seed


class Prompted(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone.requires_grad_(False)
        self.prompt = nn.Parameter(0.1 * torch.randn(1, 4, 16)).to(backbone.dtype)
        self.head = nn.Linear(16, 3)

    def forward(self, input_ids):
        words = self.backbone.embed_tokens(input_ids)
        inputs = torch.cat([self.prompt.expand(len(words), -1, -1), words], dim=1)
        return self.head(self.backbone(inputs_embeds=inputs).last_hidden_state[:, -1].float())


set_seed(36)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
accelerator = Accelerator(cpu=True)
model = Prompted(LlamaModel(config).to(torch.bfloat16))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-2)
model, optimizer = accelerator.prepare(model, optimizer)

for epoch in range(5):
    for batch in tokens.split(16):
        loss = F.cross_entropy(model(batch), batch[:, -1] % 3)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
