"""What a budget costs a step that fits, where that shows most: 900 layers of tiny ops."""

import argparse
import contextlib
import statistics
from functools import partial

import torch
from torch import nn
from turns import EnteredEachStep, describe_ratio, save, take_turns, times

from superneurons._cli.contest import Contender

WARM_UP = 5
BUDGET_BYTES = 4 << 30


class Trainee:
    def __init__(self, device: torch.device, has_hooks: bool) -> None:
        torch.manual_seed(0)
        layers = (layer for _ in range(300) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()))
        self.model = nn.Sequential(*layers).to(device)
        self._batch = torch.randn(16, 32, device=device)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach(), lambda tensor: tensor
        )
        self._context = hooks if has_hooks else contextlib.nullcontext()

    def step(self) -> torch.Tensor:
        with self._context:
            loss = self.model(self._batch).square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(Contender(partial(Trainee, device, name == "bare hooks"), device))
            for name in ("plain", "bare hooks", "ours")
        }
        contenders["ours"].enter_budget(BUDGET_BYTES)
        build = partial(EnteredEachStep, partial(Trainee, device, False), BUDGET_BYTES, device=device)
        contenders["ours, entered each step"] = stack.enter_context(Contender(build, device))
        take_turns(contenders, WARM_UP + 100)
        seconds = {name: times(contender, WARM_UP) for name, contender in contenders.items()}
        for name, each in seconds.items():
            ratio = describe_ratio(each, seconds["plain"])
            print(
                f"{name:<23} {1000 * statistics.mean(each):6.1f} ms, {ratio} times plain;"
                f" first step {1000 * contenders[name].results[0].seconds:.0f} ms"
            )
    save("overhead", seconds, device)


if __name__ == "__main__":
    main()
