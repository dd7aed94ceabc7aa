"""Two small tasks that a healthy loop learns, as source text with a part left open for a mistake."""

CLASSES = """
centres = torch.randn(4, 8)
def batch(size=32):
    y = torch.randint(4, (size,))
    return centres[y] + 0.7 * torch.randn(size, 8), y
"""
VALUES = """
slope = torch.randn(8, 1) / 3
def batch(size=32):
    x = torch.randn(size, 8)
    return x, x @ slope + 0.1 * torch.randn(size, 1)
"""


def task(
    data,
    loss,
    outputs,
    steps=150,
    last="nn.Identity()",
    optimizer="torch.optim.Adam(net.parameters(), lr=0.01)",
    before="pass",
    backward="loss.backward()",
    step="optimizer.step()",
    setup="",
):
    return f"""{data}
net = nn.Sequential(
    nn.Linear(8, 16),
    nn.ReLU(),
    nn.Linear(16, {outputs}),
    {last},
)
optimizer = {optimizer}
{setup}
seen = []
for step in range({steps}):
    x, y = batch()
    {before}
    out = net(x)
    loss = {loss}
    seen.append(loss.item())
    optimizer.zero_grad()
    {backward}
    {step}
"""


def classifier(loss="F.cross_entropy(out, y)", outputs=4, **changes):
    return task(CLASSES, loss, outputs, **changes)


def regression(loss="F.mse_loss(out, y)", outputs=1, **changes):
    return task(VALUES, loss, outputs, **changes)
