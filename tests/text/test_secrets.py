"""No credential gets from the source into a file or a report, and ordinary strings stay as they are."""

import base64
import random
import string
import textwrap
from pathlib import Path

import pytest
from harness import run_file, run_source
from paths import OLD_RUN_FILES

from gradwhy import store
from gradwhy.cli import main
from gradwhy.evidence import Evidence, Explanation
from gradwhy.observe.source.sources import Source
from gradwhy.text import masking

# Put together here, so that no scanner takes this file for a leak.
TOKEN = "hf_" + "notARealToken" * 3
chance = random.Random(1)
SHAPED = [
    TOKEN,
    "ghp_" + "a" * 36,
    "sk-" + "proj-" + "abcd" * 10,
    "AKIA" + "ABCD" * 4,
    "xoxb-" + "1234-" * 5,
    "eyJ" + "abcdefghij.abcdefghij.abcdefghij",
    chance.randbytes(20).hex(),
    base64.b64encode(chance.randbytes(30)).decode(),
    base64.urlsafe_b64encode(chance.randbytes(32)).decode(),
    "".join(chance.choices(string.ascii_letters + string.digits, k=25)),
    "".join(chance.choices(string.ascii_lowercase + string.digits, k=32)),
]


def quoted(code):
    lines = code.splitlines(keepends=True)
    source = Source(lines)
    whole = source.quote(1, len(lines))
    assert whole == [source.quote(number, number)[0] for number in range(1, len(lines) + 1)]
    return "\n".join(whole)


@pytest.mark.parametrize("secret", SHAPED, ids=range(len(SHAPED)))
@pytest.mark.parametrize("code", ['load("é", "S")', "load()  # was S", 'load(f"{x} S")', 'load("""a\nS\n""")'])
def test_a_credential_is_known_by_its_shape(code, secret):
    assert quoted(code.replace("S", secret)) == code.replace("S", "*" * len(secret))


@pytest.mark.parametrize(
    "code",
    [
        'load("ü", token="§")',
        'load(\n    "name",\n    use_auth_token=(\n        "§"\n    ),\n)',
        'API_KEY: str = "§"',
        'self.clientSecret = b"§"',
        'password, user = "§", "me"',
        'password = """§\n§"""',
        'os.environ["WANDB_API_KEY"] = "§"',
        'key = os.getenv("HF_TOKEN", "§")',
        'token = os.environ.get("MINE") or "§"',
        'load(options={"aws_secret_access_key": "§", "region": "eu-west-1"})',
        'def load(name="bert", password="§"): ...',
        'parser.add_argument("--db-password", default="§", help="of the database")',
        'run(["fetch", "--token", "§"])',
        'wandb.login(key="§")',
        'login("§")',
        'load("postgres://me:§@db.example:5432/runs")',
        'load(f"https://{user}:§@example.org/model")',
        'load("https://example.org/model?token=§&x=1")',
        'connect("host=db password=§ user=me")',
        'os.system("fetch --password § data")',
        "load()  # password: §",
        "load()  # it's token='§'",
        'load(token=f"§")',
    ],
)
def test_a_credential_is_known_by_where_it_stands(code):
    assert quoted(code.replace("§", "swordfish")) == code.replace("§", "*********")


@pytest.mark.parametrize(
    "code",
    [
        'load("meta-llama/Meta-Llama-3.1-8B-Instruct", "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ")',
        'load("laion/CLIP-ViT-H-14-laion2B-s32B-b79K", "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k")',
        'load("/data/ImageNet/ILSVRC2012/train/n01440764/n01440764_10026.JPEG", "runs/2024-05-01_12-30-45_lr3e-4")',
        'load("snapshots/0123456789abcdef0123456789abcdef01234567/model.safetensors")',
        'load("https://download.example.org:8080/models/resnet50-0676ba61.pth", "git@example.org:team/model.git")',
        'net = Wav2Vec2ForSequenceClassification(XLMRobertaXLForMaskedLM, "encoder.layer.11.attention.self.key")',
        'load(pad_token="[PAD]", eos_token="end", tokenizer="gpt2", key="loss", token_type="word", token="<s>")',
        'load(token=os.environ["HF_TOKEN"], password=args.password, api_key=open("key.txt").read(), auth=True)',
        'token = tokenizer("hello")  # one token: the first',
        'print("token: ", x, "password=" + y, f"secret={z}")',
        'load("/data/run1/fold2/lr1e3/bs32/seed42/ep10/v2/best.pt")',
        'hf_hub_download("sk-learn-compatible-model-v2")',
        "token = token[:, 0] * 1e-3 + next_token",
    ],
)
def test_ordinary_code_is_left_alone(code):
    assert quoted(code) == code


SCRIPT = """
import torch
def load(name, token):
    return torch.nn.Linear(4, 1)
def same(value, *_, **__):
    return value
nets = {{"{token}": load("team/private-model", token="swordfish")}}
optimizer = torch.optim.SGD(nets["{token}"].parameters(), lr=0.05)
for step in range(12):
    out = same(0, "é", password="swordfish") + {forward}  # {token}
    loss = (out - 1).square().mean() + same(out, secret=
        "swordfish").mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def saved_run(folder, forward):
    (folder / "train.py").write_text(SCRIPT.format(token=TOKEN, forward=forward), encoding="utf-8")
    (folder / "own").mkdir()
    return run_file(folder / "train.py", save=str(folder / "run"), folder=str(folder / "own"), explain=True)


def test_no_file_or_report_holds_a_credential(tmp_path, capsys):
    outcome = saved_run(tmp_path, f'nets["{TOKEN}"](torch.randn(8, 4)).sign()')
    site = outcome.alarms[0].site
    assert site.source[site.column : site.end_column] == f'nets["{"*" * len(TOKEN)}"](torch.randn(8, 4)).sign()'
    assert main(["show", f"{tmp_path}/run", "--json", f"{tmp_path}/json", "--html", f"{tmp_path}/page"]) == 1
    files = [tmp_path / "run", tmp_path / "json", tmp_path / "page", *(tmp_path / "own").iterdir()]
    for content in [capsys.readouterr().out.encode(), *map(Path.read_bytes, files)]:
        assert b"zero-gradient" in content or b".sign()" in content
        assert b"swordfish" not in content and b"notARealToken" not in content


def test_the_line_that_loaded_a_healthy_model_is_not_saved(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(4, 1))  # from team/private-model
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        for step in range(12):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        """)
    )
    assert run_file(script, save=str(tmp_path / "run")).report.verdict == "learning"
    content = (tmp_path / "run").read_bytes()
    assert b"optimizer.step()" in content and b"private-model" not in content


def test_a_file_of_format_1_is_masked_when_it_is_opened(tmp_path, capsys):
    released = OLD_RUN_FILES / "released.gradwhy"
    assert b"swordfish" in released.read_bytes()
    main(["show", str(released), "--html", str(tmp_path / "page")])
    for content in (capsys.readouterr().out, (tmp_path / "page").read_text()):
        assert "*********" in content and "swordfish" not in content


def test_messages_are_masked():
    message = repr(KeyError(TOKEN))
    assert b"notAReal" not in store.encode(
        Evidence(failures=[message], notes=[message], explanation=Explanation(notes=[message]))
    )
    outcome = run_source("", sabotage=lambda observer: observer.recorder.fail(KeyError(" " * 175 + TOKEN)))
    assert "***" in outcome.evidence.failures[0] and "notAReal" not in outcome.evidence.failures[0]


def test_random_keys_are_nearly_always_masked():
    chance = random.Random(0)
    keys = ["".join(chance.choices(string.ascii_letters + string.digits, k=32)) for _ in range(500)]
    assert sum(masking.text(key) == "*" * 32 for key in keys) > 480
