"""`gradwhy diff`, on the checkpoints of real training. With no learning rate, only the training state moves."""

import lightning
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from command import python, write
from diffing import _in_empty_folder, diff, refusal  # noqa: F401
from fastai.learner import save_model
from fastai.optimizer import Adam
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


class Regressor(lightning.LightningModule):
    def __init__(self, rate, class_weights):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, x, _):
        loss = self.net(x).square().mean()
        self.log("error", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def with_lightning(rate):
    callbacks = [EarlyStopping("error"), ModelCheckpoint(".", "{epoch}", monitor="error", save_top_k=2)]
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=callbacks)
    trainer.fit(Regressor(rate, torch.ones(2)), torch.utils.data.DataLoader(torch.randn(8, 4), 4))
    return "epoch=0.ckpt", "epoch=1.ckpt", 2


def with_trainer(rate, lora=False):
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16))
    if lora:
        net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    data = [{"input_ids": x, "labels": x} for x in torch.randint(16, (8, 8))]
    options = transformers.TrainingArguments(
        ".", max_steps=2, save_steps=1, learning_rate=rate, report_to=[], use_cpu=True
    )
    transformers.Trainer(net, options, train_dataset=data).train()
    return "checkpoint-1", "checkpoint-2", 2 if lora else 16


def with_peft(rate):
    return with_trainer(rate, lora=True)


def with_fastai(rate):
    net = torch.nn.Linear(4, 1)
    optimizer = Adam(net.parameters(), lr=rate)
    for name in ("old.pth", "new.pth"):
        net(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        save_model(name, net, optimizer)
    return "old.pth", "new.pth", 2


def with_accelerate(rate):
    accelerator, net = Accelerator(cpu=True), torch.nn.Linear(4, 1)
    _, net, optimizer = accelerator.prepare(torch.nn.Linear(4, 1), net, torch.optim.Adam(net.parameters(), rate))
    for name in ("old", "new"):
        accelerator.backward(net(torch.randn(2, 4)).sum())
        optimizer.step()
        accelerator.save_state(name)
    return "old", "new", 2


@pytest.mark.parametrize(("rate", "verdict"), [(0.0, "identical"), (0.1, "weights-changed")])
@pytest.mark.parametrize("train", [with_lightning, with_trainer, with_peft, with_fastai, with_accelerate])
def test_only_weights_decide(train, rate, verdict):
    torch.manual_seed(0)
    old, new, trained = train(rate)
    text, result, _ = diff(old, new)
    assert (result["verdict"], result["counts"]["changed"]) == (verdict, trained if rate else 0)
    assert "the training state differs" in text


DEEPSPEED = """
    import os
    import sys
    import torch
    import deepspeed

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # optional, and would be compiled from C++
        for stage in (2, 3):
            net = torch.nn.Linear(4, 2)
            config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
            config["zero_optimization"]["reduce_bucket_size"] = 1000
            engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(net.parameters()), config=config)
            for tag in ("old", "new"):
                engine.backward(engine(torch.randn(4, 4)).sum())
                engine.step()
                engine.save_checkpoint(f"zero{stage}", tag)
        torch.distributed.destroy_process_group()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_deepspeed(tmp_path):
    write(tmp_path, DEEPSPEED, training=False)
    saved = python(tmp_path, "train.py", env={"DS_ACCELERATOR": "cpu"})
    assert saved.returncode == 0, saved.stderr
    _, _, rows = diff(*(f"zero2/{tag}/mp_rank_00_model_states.pt" for tag in ("old", "new")))
    assert {name: row["status"] for name, row in rows.items()} == {"weight": "changed", "bias": "changed"}
    for path in ("zero3", "zero3/old", "zero3/old/zero_pp_rank_0_mp_rank_00_model_states.pt"):
        assert "zero_to_fp32.py" in refusal(path)
