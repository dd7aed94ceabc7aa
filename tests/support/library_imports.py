"""What the library cases import, imported once for all their forks. Transformers loads each model on first use."""

# ruff: noqa: F401
import os

import accelerate
import fastai.callback.all
import lightning
import peft
from transformers import BertModel, GPT2LMHeadModel, LlamaModel, Trainer, ViTModel

os.environ["DS_ACCELERATOR"] = "cpu"  # or DeepSpeed prints a warning with the time in it, and no two runs are alike
