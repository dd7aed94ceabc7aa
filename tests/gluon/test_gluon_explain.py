import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwhy
from gradwhy.errors import InputError


class Triplet(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Dense(3, activation="tanh", in_units=4)

    def hybrid_forward(self, F, anchor, positive, negative):
        a = self.encoder(anchor)
        p = self.encoder(positive)
        n = self.encoder(negative)
        return F.square(a - p).sum(axis=1) - F.square(a - n).sum(axis=1)


@pytest.fixture
def net():
    mx.random.seed(0)
    net = Triplet()
    net.initialize(mx.init.Xavier())
    return net


@pytest.fixture
def batch(net):
    return [nd.random.normal(shape=(5, 4)) for _ in range(3)]


def gradient_of_each_call(net, batch):
    """The slow, obvious way: a copy of the weight for each call."""
    copies = [net.encoder.weight.data().copy() for _ in batch]
    for copy in copies:
        copy.attach_grad()
    with autograd.record():
        a, p, n = (nd.dot(x, copy, transpose_b=True).tanh() for x, copy in zip(batch, copies, strict=True))
        loss = (a - p).square().sum() - (a - n).square().sum()
    loss.backward()
    return [copy.grad.asnumpy() for copy in copies]


def backward(net, batch):
    with autograd.record():
        loss = net(*batch)
    loss.backward()


def values(shares):
    return [share.gradient.asnumpy() for share in shares]


def check_sum(shares, parameter):
    np.testing.assert_allclose(sum(values(shares)), parameter.grad().asnumpy(), atol=1e-5)


@pytest.mark.parametrize("hybrid", [False, True])
def test_calls_are_summed_and_come_in_forward_order(net, batch, hybrid):
    net.encoder.hybridize(hybrid)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0})
    with gradwhy.explain() as why:
        backward(net, batch)
        trainer.step(5)
    shares = why.calls("encoder.weight")
    assert [share.label for share in shares] == [f"self.encoder({x})" for x in ("anchor", "positive", "negative")]
    np.testing.assert_allclose(values(shares), gradient_of_each_call(net, batch), atol=1e-5)
    check_sum(shares, net.encoder.weight)
    text = " ".join(str(why).split())
    assert all(words in text for words in ("summed, not averaged", "the sum of 5 values", "divides the gradient by 5"))


def test_calls_under_a_hybridized_parent_are_given_without_their_order(net, batch):
    net.hybridize()
    with gradwhy.explain() as why:
        backward(net, batch)
    found, expected = values(why.calls("encoder.weight")), gradient_of_each_call(net, batch)
    np.testing.assert_allclose(sorted(found, key=np.sum), sorted(expected, key=np.sum), atol=1e-5)
    assert any("hybridize(False)" in note for note in why.notes)


def test_calls_under_static_alloc_are_one_share_and_say_so(net, batch):
    net.hybridize(static_alloc=True)
    with gradwhy.explain() as why:
        backward(net, batch)
    assert [share.label for share in why.calls("encoder.weight")] == ["3 calls together"]
    check_sum(why.calls("encoder.weight"), net.encoder.weight)
    assert any("hybridize(False)" in note for note in why.notes)


@pytest.mark.parametrize("request_, count, fate", [("write", 3, "lost"), ("add", 6, "added")])
def test_write_and_add_across_backwards(net, batch, request_, count, fate):
    net.collect_params().setattr("grad_req", request_)
    with gradwhy.explain() as why:
        backward(net, batch)
        backward(net, batch[::-1])
    assert len(why.calls("encoder.weight")) == count
    check_sum(why.calls("encoder.weight"), net.encoder.weight)
    assert str(why).splitlines()[2].endswith(fate)
    assert any(f'grad_req="{request_}"' in note for note in why.notes)


def test_terms_with_uses_of_their_own_are_exact(net, batch):
    weight = net.encoder.weight
    with gradwhy.explain() as why:
        with autograd.record():
            fit = net.encoder(batch[0]).square().mean()
            dead = weight.data().detach().abs().sum()
            loss = fit + 0.1 * weight.data().square().sum() + dead
        loss.backward()
    shares = why.terms("encoder.weight")
    assert [share.label for share in shares] == ["fit", "0.1 * weight.data().square().sum()", "dead"]
    np.testing.assert_allclose(values(shares)[1:], [0.2 * weight.data().asnumpy(), np.zeros((3, 4))], atol=1e-6)
    check_sum(shares, weight)
    assert "inert" in str(why)


def test_terms_that_share_a_call_are_shown_together_with_the_reason(net, batch):
    with gradwhy.explain() as why:
        with autograd.record():
            out = net.encoder(batch[0])
            size, spread = out.square().mean(), out.abs().mean()
            loss = size + spread
        loss.backward()
    assert [share.label for share in why.terms("encoder.weight")] == ["size and spread"]
    assert any("second backward" in note for note in why.notes)


def test_inside_a_watch_that_sees_nothing_of_it(net, batch):
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    with gradwhy.watch() as run:
        for _ in range(12):
            with gradwhy.explain() as why:
                backward(net, batch)
            trainer.step(5)
    assert len(why.calls("weight")) == 3
    assert (run.report.verdict, len(run.report.parameters), run.report.complete) == ("learning", 2, True)


def test_no_backward_is_an_error(net, batch):
    with pytest.raises(InputError, match="no backward"), gradwhy.explain():
        net(*batch)


def test_a_weight_that_is_used_through_a_view_or_a_snapshot(net, batch):
    start, weight = gradwhy.snapshot(net), net.encoder.weight
    weight.set_data(weight.data() + 1)
    with gradwhy.explain() as why:
        with autograd.record():
            loss = (
                weight.data().reshape(-1).sum()
                + 3 * weight.data().as_np_ndarray().as_nd_ndarray().sum()
                + start.distance()
            )
        loss.backward()
    np.testing.assert_allclose([share.mean() for share in values(why.terms("weight"))], [1, 3, 2], rtol=1e-5)
