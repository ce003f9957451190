"""Random loops that depart from their habits under "update" give plain PyTorch's bits, or its error.

`pytest tests/promises/test_random_updates.py --programs 2000` runs the long version.
"""

import contextlib
import io
import random
import signal
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from gpu_budgets import on_another_thread
from harness import ALL, BOTH, CUDA, HAS_PAGING, HAS_POOL, differences, observe, squeezed_run
from programs import WIDTH, batch, mlp
from torch import nn

from superneurons._variants import early_update

pytestmark = pytest.mark.filterwarnings("ignore:.*partly applied", "ignore:.*lr_scheduler")

STEPS = 6
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.1),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    partial(torch.optim.AdamW, lr=0.01, fused=True),
    partial(torch.optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    partial(torch.optim.RMSprop, momentum=0.5),
    torch.optim.Adagrad,
]


class Skip(Exception):
    """Ends a step where it is."""


def _skip(*_):
    raise Skip


def _gradients(loop):
    return [None if weight.grad is None else weight.grad.clone() for weight in loop.model.parameters()]


def _scale_gradients(loop):
    for weight in loop.model.parameters():
        if weight.grad is not None:
            weight.grad.mul_(0.5)


def _swap(loop):
    other = nn.Parameter(torch.randn(WIDTH))
    other.grad = torch.randn(WIDTH)
    torch.utils.swap_tensors(loop.bias, other)


def _load_state(loop):
    groups = [
        {**group, "params": [0] * len(group["params"])} for group in loop.optimizer.param_groups
    ]  # The state is empty, so the numbers don't matter.
    if not isinstance(loop.optimizer, torch.optim.Adagrad):  # It makes its state only once.
        loop.optimizer.load_state_dict({"state": {}, "param_groups": groups})


def _save_on_signal(loop):
    def save(*_):
        torch.save([loop.model.state_dict(), loop.optimizer.state_dict()], io.BytesIO())

    earlier = signal.signal(signal.SIGUSR1, save)
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


ANYWHERE = {
    "nothing": lambda loop: None,
    "log gradients": lambda loop: loop.log.append(_gradients(loop)),
    "log gradients on a thread": lambda loop: loop.log.append(on_another_thread(_gradients, loop)),
    "scale gradients on a thread": lambda loop: on_another_thread(_scale_gradients, loop),
    "clip": lambda loop: loop.log.append(nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)),
    "zero in place": lambda loop: loop.optimizer.zero_grad(set_to_none=False),
    "remove a gradient": lambda loop: setattr(loop.bias, "grad", None),
    "replace a gradient": lambda loop: setattr(loop.bias, "grad", torch.randn(WIDTH)),
    "another optimizer": lambda loop: torch.optim.SGD(loop.model.parameters(), 0.1).step(),
    "another backward": lambda loop: loop.model(batch()).mean().backward(),
    "log a weight": lambda loop: loop.log.append(loop.bias.detach().clone()),
    "list a weight": lambda loop: loop.log.append(loop.bias.tolist()),
    "decay a weight": lambda loop: loop.bias.data.mul_(0.5),
    "decay a weight on a thread": lambda loop: on_another_thread(loop.bias.detach().mul_, 0.5),
    "new data": lambda loop: setattr(loop.bias, "data", torch.randn(WIDTH)),
    "set_": torch.no_grad()(lambda loop: loop.bias.set_(torch.randn(WIDTH))),
    "swap_tensors": _swap,
    "load a weight": lambda loop: loop.model.load_state_dict({"0.bias": torch.randn(WIDTH)}, strict=False),
    "load state": _load_state,
    "freeze or thaw": lambda loop: loop.bias.requires_grad_(not loop.bias.requires_grad),
    "new rate": lambda loop: loop.optimizer.param_groups[-1].update(lr=0.1 * random.random()),
    "reverse the groups": lambda loop: loop.optimizer.param_groups.reverse(),
    "save on a signal": _save_on_signal,
    "skip": _skip,
}
IN_BACKWARD = ("skip", "new rate", "log a weight", "log gradients", "remove a gradient", "decay a weight")
DEPARTURES = [
    *((place, name) for place in ("before forward", "before step", "after step") for name in ANYWHERE),
    *(("before step", name) for name in ANYWHERE),
    *(("in backward", name) for name in IN_BACKWARD * 2),
    *[("forward", "fewer layers"), ("step", "step after an error"), ("step", "leave before it")] * 3,
]


class Loop:
    def __init__(self, seed, scope):
        self.choices = choices = random.Random(seed)
        self.scope, self.log, self.early_steps = scope, [], 0
        self.enters_each_step, self.zeroes_first = choices.random() < 0.3, choices.random() < 0.5
        self.departures = []
        for _ in range(choices.randint(1, 2)):
            first = choices.choice([0, 1, 2, 3, 3, 4, 4, 5])
            self.departures.append(
                (range(first, choices.choice([first + 1, STEPS])), choices.choice(DEPARTURES))
            )

    def __call__(self):
        self.model = model = mlp(3, self.choices.choice([nn.GELU, nn.Tanh, nn.Dropout]))
        if self.choices.random() < 0.3:
            model[4].weight = model[2].weight
        self.bias = self.choices.choice(model[::2]).bias
        groups = [{"params": model[:2].parameters(), "lr": 0.02}, {"params": model[2:].parameters()}]
        self.optimizer = self.choices.choice(OPTIMIZERS)(groups)
        with contextlib.ExitStack() as self.entry:
            self.entry.enter_context(self.scope)
            for number in range(STEPS):
                self.due = [departure for steps, departure in self.departures if number in steps]
                if self.zeroes_first:
                    self.optimizer.zero_grad()
                with contextlib.suppress(Skip):
                    self._step()
                if not self.zeroes_first:
                    self.optimizer.zero_grad()
        return self.log, model.state_dict(), sorted(self.optimizer.state_dict()["state"].items())

    def _step(self):
        self._depart("before forward")
        hidden = self.model[:2](batch())
        hidden.register_hook(self._in_backward)
        loss = self.model[2 : 4 if ("forward", "fewer layers") in self.due else 6](hidden).square().mean()
        self.log.append(loss.detach())
        try:
            loss.backward()
        except Skip:
            if ("step", "step after an error") not in self.due:
                raise
        del hidden, loss  # `swap_tensors` refuses a weight that a graph holds.
        self.early_steps += type(self.model[2].weight.grad) not in (torch.Tensor, type(None))
        self._depart("before step")
        with self._outside(("step", "leave before it") in self.due):
            self.optimizer.step()
        with self._outside(self.enters_each_step):
            self._depart("after step")

    def _in_backward(self, gradient):
        self._depart("in backward")
        if ("step", "step after an error") in self.due:
            raise Skip

    def _depart(self, place):
        for name in [name for where, name in self.due if where == place]:
            ANYWHERE[name](self)

    @contextlib.contextmanager
    def _outside(self, is_wanted):
        if is_wanted:
            self.entry.close()
        try:
            yield
        finally:
            if is_wanted:
                self.entry.enter_context(self.scope)


def _outcome(seed, device):
    choices = random.Random(-seed)
    backend = "cuda" if device == "cuda" else choices.choice(["cpu", *["pool"] * HAS_POOL])
    can_page = {"cpu": False, "pool": HAS_PAGING, "cuda": True}[backend]
    run = squeezed_run(backend, (*choices.choice([BOTH, ALL if can_page else BOTH]), "update"), 10_000)
    try:
        expected = observe(Loop(seed, contextlib.nullcontext()), device=device)
    except RuntimeError:
        return "invalid"  # Plain PyTorch refuses some loops, such as one that edits what backward needs.
    loop, group_bytes = Loop(seed, run), choices.choice([1, 100_000, 1 << 30])
    try:
        with mock.patch.object(early_update, "group_bytes", return_value=group_bytes):
            assert differences(expected, observe(loop, device=device)) == []
    except Exception as error:
        if isinstance(error, RuntimeError) and "were updated during backward" in str(error):
            assert any(name != "nothing" for _, (_, name) in loop.departures)
            return "error"
        error.add_note(f"seed {seed}, {backend}, {loop.departures}")
        raise
    return "same bits, early" if loop.early_steps else "same bits, off"


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_same_bits_or_an_error(device, pytestconfig):
    count = max(pytestconfig.getoption("programs") // 3, 16)  # Each takes several steps.
    outcomes = Counter(_outcome(seed, device) for seed in range(count))
    assert outcomes["same bits, early"] >= 0.15 * count, outcomes
    assert outcomes["error"] >= 0.15 * count, outcomes
    assert outcomes["same bits, off"], outcomes
