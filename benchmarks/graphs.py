"""Synthetic steps, for judging the planner."""

from superneurons._plan.step import Step
from superneurons._plan.trace import Event, Tick, Trace, TracedOp, Value

MB = 10**6


def network(layers):
    """Each layer is (inputs, size, seconds, replayable), and saves its output. Value 0 is the batch."""
    ops, values = [], [Value(MB, held_until=10**9)]
    for inputs, size_bytes, seconds, replayable in layers:
        ops.append(TracedOp("forward", inputs, (len(values),), seconds, 0, replayable))
        values.append(Value(size_bytes, saved=True))
    gradient = ()
    for index in range(len(layers), 0, -1):
        ops.append(TracedOp("unpack", (index,)))
        ops.append(TracedOp("backward", (index, *gradient), (len(values),), 2 * layers[index - 1][2]))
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


def training_step(layers, weight_bytes=MB, activation_bytes=4 * MB):
    """Layers of a dear product and a cheap GELU, with their ticks, and an update with one moment."""
    ops, values, ticks, end = [], [], [], 10**6

    def value(size_bytes, **details):
        values.append(Value(size_bytes, **details))
        return len(values) - 1

    def state(**details):
        return value(weight_bytes, kept_until=end, is_state=True, **details)

    def tick(event, index):
        ticks.append(Tick(len(ops), event, index))
        if event is Event.LOAD:
            ops.append(TracedOp("unpack", (index,)))

    hidden, made = value(activation_bytes, saved=True, held_until=end), []
    for _ in range(layers):
        weight, product, result = (
            state(),
            value(activation_bytes, saved=True),
            value(activation_bytes, saved=True),
        )
        made.append((hidden, weight, product))
        tick(Event.SAVE, hidden)
        ops.append(TracedOp("mm", (hidden, weight), (product,), 5e-3, replayable=True))
        tick(Event.SAVE, product)
        ops.append(TracedOp("gelu", (product,), (hidden := result,), 1e-4, replayable=True))
    gradients = []
    for inputs, weight, product in reversed(made):
        tick(Event.LOAD, product)
        ops.append(TracedOp("gelu_backward", (hidden, product), (inner := value(activation_bytes),), 1e-4))
        tick(Event.LOAD, inputs)
        gradients.append((weight, state(held_until=len(ops))))
        ops.append(
            TracedOp(
                "mm", (inner, inputs, weight), (hidden := value(activation_bytes), gradients[-1][1]), 1e-2
            )
        )
    for weight, gradient in reversed(gradients):
        moment = state()
        ops.append(TracedOp("sgd", (weight, gradient, moment), seconds=1e-4, writes=(weight, moment)))
    return Step(Trace(tuple(ops), tuple(values), tuple(ticks), update_ops=layers))


def residual_network(blocks):
    """Each block saves a wide copy of the stream and two wider values, as a transformer's does.

    The stream itself is never saved.
    """
    ops, values, ticks, saves = [], [Value(MB, held_until=10**6)], [], []

    def forward(name, reads, size_bytes, seconds, *, saved=False):
        ops.append(TracedOp(name, reads, (len(values),), seconds, replayable=True))
        values.append(Value(size_bytes, saved=saved))
        if saved:
            ticks.append(Tick(len(ops), Event.SAVE, len(values) - 1, len(saves)))
            saves.append(len(values) - 1)
        return len(values) - 1

    stream = forward("embedding", (0,), MB, 1e-4)
    for _ in range(blocks):
        hidden = forward("widen", (stream,), 2 * MB, 1e-4, saved=True)
        hidden = forward("mm", (hidden,), 8 * MB, 5e-3, saved=True)
        hidden = forward("gelu", (hidden,), 8 * MB, 1e-4, saved=True)
        stream = forward("add", (stream, forward("mm", (hidden,), MB, 5e-3)), MB, 1e-4)
    gradient = forward("loss", (stream,), MB, 1e-4)
    for number, index in reversed(list(enumerate(saves))):
        ticks.append(Tick(len(ops), Event.LOAD, index, number))
        ops.append(TracedOp("unpack", (index,)))
        ops.append(TracedOp("backward", (index, gradient), (gradient := len(values),), 7e-3))
        values.append(Value(MB))
    return Step(Trace(tuple(ops), tuple(values), tuple(ticks)))
