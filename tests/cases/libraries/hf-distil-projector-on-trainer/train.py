import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed


class DistilTrainer(Trainer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.projector = nn.Linear(16, 32)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        states = self.projector(outputs.hidden_states[-1])
        loss = outputs.loss + F.mse_loss(states, teacher(inputs["input_ids"]))
        return (loss, outputs) if return_outputs else loss


set_seed(35)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
teacher = nn.Embedding(24, 32).requires_grad_(False)
model = LlamaForCausalLM(config)
dataset = [{"input_ids": row, "labels": row} for row in tokens]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, max_steps=40, per_device_train_batch_size=16, learning_rate=1e-2, use_cpu=True,
        report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True,
    )
    trainer = DistilTrainer(model=model, args=args, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    result = trainer.train()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {result.training_loss:.6f} checksum {checksum:.6f}")
