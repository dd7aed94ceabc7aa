"""Which edits the search of `gradwhy fix` keeps, and which it rejects."""

import pytest
from fixing import fix_source

from gradwhy.diagnose import edits
from gradwhy.diagnose.edits.fault import edit
from gradwhy.editing import expressions, statements, tree

SCRIPT = """
x = torch.randn(128, 4)
y = x[:, :1].tanh()
body, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(40):
    hidden = body(x).tanh().detach()
    first = F.mse_loss(head(hidden), y)
    loss = first + 1e-9 * F.l1_loss(head(hidden), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def added(diff):
    return [line[1:].strip() for line in diff.splitlines() if line.startswith("+") and not line.startswith("+++")]


def uncut(node):
    return expressions.replace(node, tree.owner(node))


def last(node):
    return tree.block(node)[-1]


BAD_EDITS = {
    "the finding is still there": lambda node: [statements.after(node, "pass")],
    "it would hide a finding": lambda node: [statements.after(node, "pass")._replace(text="  # gradwhy: ignore")],
    "the script ends with ZeroDivisionError": lambda node: [uncut(node), statements.after(node, "1 / (20 - step)")],
    "the run ends after 21 steps": lambda node: [uncut(node), statements.after(last(node), "if step == 20: break")],
    "then there is grad-accumulating": lambda node: [uncut(node), statements.remove(tree.later(node)[2])],
    "`body.bias` still does not learn": lambda node: [
        statements.before(tree.loops(node)[0], "body.requires_grad_(False)")
    ],
    "`head.bias` no longer learns": lambda node: [
        uncut(node),
        statements.before(tree.loops(node)[0], "head.requires_grad_(False)"),
    ],
    "the loss has lost a term": lambda node: [uncut(node), expressions.replace(tree.later(node)[1].value, "first")],
    "the loss ends at": lambda node: [uncut(node), statements.after(node, "optimizer.param_groups[0]['lr'] = 1e-4")],
}


@pytest.mark.parametrize("reason", BAD_EDITS)
def test_an_edit_that_is_not_proved_is_rejected_with_its_reason(monkeypatch, reason):
    monkeypatch.setattr(edits, "EDITORS", {"graph-cut": [lambda _, node: [edit("try", *BAD_EDITS[reason](node))]]})
    result, diff = fix_source(SCRIPT)
    ((left,), (tried,)) = result.unmended, result.unmended[0].tried
    assert (diff, result.mended, left.finding.code) == ("", [], "graph-cut")
    assert tried.reason.startswith(reason)


def test_the_right_edit_is_kept_with_its_proof():
    result, diff = fix_source(SCRIPT)
    (mended,) = result.mended
    assert added(diff) == ["hidden = body(x).tanh()"] and not result.unmended
    assert mended.stuck == mended.learning == ["body.weight", "body.bias"]
    assert mended.after.end < mended.before.end and not mended.not_compared


def test_healthy_code_gets_no_patch():
    result, diff = fix_source(SCRIPT.replace(".detach()", ""))
    assert (diff, result.mended, result.unmended) == ("", [], [])


def test_several_faults_end_in_one_diff():
    result, diff = fix_source("""
        x = torch.randn(256, 8)
        y = x[:, :2].sum(1, keepdim=True).tanh()
        encoder, head = nn.Linear(8, 16), nn.Linear(16, 1)
        start = encoder.weight.data
        for step in range(80):
            features = encoder(x).detach().numpy()
            hidden = torch.from_numpy(np.tanh(features) - np.mean(features, axis=0, keepdims=True))
            loss = F.mse_loss(head(hidden), y)
            optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print((encoder.weight - start).norm().item())
        """)
    assert not result.unmended and added(diff) == [
        "start = encoder.weight.data.clone()",
        "optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)",
        "features = encoder(x)",
        "hidden = torch.tanh(features) - torch.mean(features, dim=0, keepdim=True)",
    ]


def test_a_step_under_a_condition_is_not_got_around():
    result, diff = fix_source(
        SCRIPT.replace(".detach()", "").replace("optimizer.step()", "if step < 0: optimizer.step()")
    )
    assert (diff, [left.finding.code for left in result.unmended]) == ("", ["step-missing"])


DIVERGES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=5.0)
args = parser.parse_args([])
x = torch.randn(64, 4)
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr={})
for step in range(60):
    optimizer.zero_grad()
    F.mse_loss(net(x), x[:, :1]).backward()
    optimizer.step()
"""


def test_a_default_is_edited_and_a_value_from_elsewhere_gets_words():
    assert added(fix_source(DIVERGES.format("args.lr"))[1]) == ['parser.add_argument("--lr", type=float, default=0.5)']
    result, diff = fix_source(DIVERGES.format("args.lr"), arguments=["train.py", "--lr=5"])
    assert (diff, result.unmended[0].advice) == ("", "pass `--lr 0.5`")
    result, diff = fix_source(DIVERGES.format('float("5")'))
    assert (diff, result.unmended[0].advice) == ("", 'where `float("5")` gets its value, write 0.5 for 5')
