import tempfile

import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

set_seed(38)
config = LlamaConfig(
    vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    max_position_embeddings=32, pad_token_id=0, initializer_range=0.1,
)
tokens = 3 + (torch.randint(20, (128, 1)) + 2 * torch.arange(8)) % 20
model = get_peft_model(LlamaForCausalLM(config), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
dataset = [{"input_ids": row, "labels": row} for row in tokens]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, max_steps=40, per_device_train_batch_size=16, learning_rate=0.1, use_cpu=True,
        report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True,
        optim="adafactor", gradient_accumulation_steps=2, lr_scheduler_type="cosine", warmup_steps=3,
    )
    trainer = Trainer(model=model, args=args, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    result = trainer.train()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {result.training_loss:.6f} checksum {checksum:.6f}")
