import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

set_seed(40)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
config.use_cache = False
model = LlamaForCausalLM(config)
dataset = [{"input_ids": row, "labels": row} for row in tokens]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, max_steps=40, per_device_train_batch_size=16, learning_rate=1e-2, use_cpu=True,
        report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True,
        bf16=True, gradient_checkpointing=True, weight_decay=0.01,
    )
    trainer = Trainer(model=model, args=args, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    result = trainer.train()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {result.training_loss:.6f} checksum {checksum:.6f}")
