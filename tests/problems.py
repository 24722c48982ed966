"""Small problems and helpers that the tests share."""

import io

import torch
from torch import nn

from aadl_dist import accelerate, stats

# They divide evenly among 1, 2, 3, 4, 5 and 8 ranks.
SAMPLES = 120


def network(dtype=torch.float64, seed=0, width=7):
    torch.manual_seed(seed)
    layers = [nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, 1)]
    return nn.Sequential(*layers).to(dtype)


def regression(dtype=torch.float64, part=0, parts=1):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(SAMPLES, 5, generator=generator, dtype=torch.float64)
    targets = (inputs[:, :1] * inputs[:, 1:2]).tanh() + inputs[:, 2:3].sin()
    return inputs[part::parts].to(dtype), targets[part::parts].to(dtype)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.02, momentum=0.5)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.002, betas=(0.5, 0.999))


class Run:
    """Full-batch regression. By default it stores every second step, so short runs jump."""

    def __init__(self, model=None, optimizer=sgd, data=None, plain=False, **options):
        self.model = network() if model is None else model
        self.data = data or regression(next(self.model.parameters()).dtype)
        self.optimizer = optimizer(self.model.parameters()) if callable(optimizer) else optimizer
        if options.get("safeguard") == "loss":
            options["safeguard"] = self.loss
        if options.pop("with_model", False):
            options["model"] = self.model
        if not plain:
            stride = None if options.get("acceleration_type") == "quasi_newton" else 2
            accelerate(self.optimizer, **{"store_each_nth": stride, **options})

    def loss(self):
        return (self.model(self.data[0]) - self.data[1]).abs().square().mean()

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        return loss

    def train(self, steps, with_closure=False):
        for _ in range(steps):
            if with_closure:
                self.optimizer.step(self.closure)
            else:
                self.closure()
                self.optimizer.step()
        return self

    def save(self):
        return through_file(
            {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        )

    def load(self, checkpoint):
        checkpoint = through_file(checkpoint)  # torch would share its tensors
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.model.load_state_dict(checkpoint["model"])
        return self

    @property
    def weights(self):
        return flat(self.model.parameters())

    @property
    def stats(self):
        return stats(self.optimizer)


def flat(tensors):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([tensor.detach().reshape(-1) for tensor in whole])


def through_file(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def rising_loss():
    """A safeguard under which every jump is rejected."""
    values = iter(range(10**9))
    return lambda: next(values)


def with_idle_parts(dtype=torch.float64):
    model = nn.Sequential(nn.BatchNorm1d(5), network()).to(dtype)
    model[1][0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3, dtype=dtype))
    return model
