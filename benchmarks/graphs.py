"""Synthetic steps, for judging the planner."""

from superneurons._plan.step import Step
from superneurons._plan.trace import Op, Trace, Value

MB = 10**6


def network(layers):
    """Each layer is (inputs, size, seconds, replayable), and saves its output. Value 0 is the batch."""
    ops, values = [], [Value(MB, held_until=10**9)]
    for inputs, size_bytes, seconds, replayable in layers:
        ops.append(Op("forward", inputs, (len(values),), seconds, 0, replayable))
        values.append(Value(size_bytes, saved=True))
    gradient = ()
    for index in range(len(layers), 0, -1):
        ops.append(Op("unpack", (index,)))
        ops.append(Op("backward", (index, *gradient), (len(values),), 2 * layers[index - 1][2]))
        gradient = (len(values),)
        values.append(Value(values[index].size_bytes))
    return Step(Trace(tuple(ops), tuple(values)))


def chain(costs):
    return network([((index,), MB, seconds, True) for index, seconds in enumerate(costs)])


def random_network(choices, layers):
    return network(
        [
            (
                tuple({index, *choices.sample(range(max(index - 4, 0), index + 1), 1)}),
                choices.randint(1, 8) * MB,
                choices.choice([1e-4, 1e-3, 2e-2]) * choices.uniform(0.5, 2),
                choices.random() < 0.8,
            )
            for index in range(layers)
        ]
    )
