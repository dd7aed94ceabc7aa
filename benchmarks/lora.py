"""A LoRA fine-tune of distilgpt2 with the Trainer: `lora.py STEPS` prints its seconds, peak megabytes and checksum."""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from turns import Turns


class TakeTurns(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        turns.step()


set_seed(0)
turns = Turns(int(sys.argv[1]))
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 1)) + torch.arange(32)]
with tempfile.TemporaryDirectory() as folder:
    settings = {
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "learning_rate": 1e-3,
    }
    arguments = TrainingArguments(folder, max_steps=int(sys.argv[1]), per_device_train_batch_size=4, **settings)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[TakeTurns])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
turns.finish(sum(p.double().sum().item() for p in model.parameters() if p.requires_grad))
