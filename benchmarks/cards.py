"""Our step against checkpointing's, in its own peak, on three simulated cards.

Each contender has a process of its own, and they step in turn. A step's time is the mean of the loop's later
half. Run it from the root of the repository, with the CUDA build of torch: python -m benchmarks.cards
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

import model_gpu
from benchmarks.gpu import BESIDE_PEERS, EXPANDABLE, GIB, NO_COPIES_SHARE, RESULTS, TRIAL, Trials

CARDS = {"3060": (24, 320, 12), "4090": (150, 900, 24), "H100": (600, 2500, 50)}
"""Each has its TFLOPS, and the GB/s of its memory and of its link."""
_SLOW_HOST = {"MODEL_GPU_HOST_SPEED": "0.5"}
_AMPLE_GIB, _PAGED_GIB = 78, 12
_FIRST_STEPS = 6
_FIGURES = "{seconds:.3f} | {peer_seconds:.3f} | {ratio:.2f} | {added_seconds:.1f} | {pinned_gib:.1f}"


class Entrant(NamedTuple):
    contender: str
    budget_gib: float = _AMPLE_GIB
    variables: tuple[tuple[str, str], ...] = ()


def heats(loop: str, peak_gib: float, allocator: dict[str, str]) -> dict[str, tuple[Entrant, Entrant]]:
    """Returns, for each column of the table, one of our contenders and the one that it is compared with."""
    slow = tuple(_SLOW_HOST.items())
    peer = Entrant("checkpoint", variables=tuple(allocator.items()))
    slow_peer = peer._replace(variables=peer.variables + slow)
    found = {
        "ours": (Entrant("ours", peak_gib), peer),
        "slow-host": (Entrant("ours", peak_gib, slow), slow_peer),
        "recompute": (Entrant("ours-recompute", NO_COPIES_SHARE * peak_gib), peer),
        "fits": (Entrant("ours"), Entrant("plain")),
        "twin": (Entrant("ours", peak_gib, (("SUPERNEURONS_CORE", "python"),)), peer),
    }
    if loop == "llama-8b-lora":
        found["paged"] = Entrant("ours", _PAGED_GIB), peer
        found["paged-slow-host"] = Entrant("ours", _PAGED_GIB, slow), slow_peer
    return found


def checkpointing_peak(loop: str) -> tuple[float, dict[str, str]]:
    """Returns it in GiB, with the kind of segment that makes it lowest. It doesn't depend on the card."""
    path = RESULTS / f"checkpointing-peak-{loop}.json"
    if not path.exists():
        trial = Trials(on_model=True).lowest_checkpointing(loop)
        path.write_text(json.dumps([trial["peak_bytes"] / GIB, EXPANDABLE if trial["is_expandable"] else {}]))
    return tuple(json.loads(path.read_text()))


def environment_of(card: str) -> dict[str, str]:
    names = "MODEL_GPU_TFLOPS", "MODEL_GPU_HBM_GBS", "MODEL_GPU_LINK_GBS"
    return model_gpu.environment(computing=False) | dict(zip(names, map(str, CARDS[card]), strict=True))


def step_in_turn(loop: str, card: str, entrants: list[Entrant]) -> dict[Entrant, dict | None]:
    """Returns each one's trial, or None if it failed."""
    base = environment_of(card)
    with ExitStack() as stack:
        processes = {}
        for each in entrants:
            command = [sys.executable, TRIAL, loop, each.contender, str(each.budget_gib), "--in-turn"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[each] = stack.enter_context(
                subprocess.Popen(command, env=base | dict(each.variables), **pipes)
            )
        lines = {each: process.stdout.readline() for each, process in processes.items()}
        while waiting := [each for each in entrants if lines[each] == "ready\n"]:
            for each in waiting:
                print(file=processes[each].stdin, flush=True)
                lines[each] = processes[each].stdout.readline()
    return {each: json.loads(line) if line else None for each, line in lines.items()}


def settled_seconds(trials: list[dict]) -> float:
    return statistics.mean(step for each in trials for step in each["seconds"][len(each["seconds"]) // 2 :])


def first_steps_seconds(trials: list[dict]) -> float:
    return statistics.mean(sum(each["seconds"][:_FIRST_STEPS]) for each in trials)


def compare(loop: str, card: str, columns: list[str], rounds: int) -> list[dict]:
    pairs = {name: pair for name, pair in heats(loop, *checkpointing_peak(loop)).items() if name in columns}
    entrants = list(dict.fromkeys(each for pair in pairs.values() for each in pair))
    trials = [step_in_turn(loop, card, entrants) for _ in range(rounds)]
    rows = []
    for name, (entrant, peer) in pairs.items():
        ours, theirs = [each[entrant] for each in trials], [each[peer] for each in trials]
        row = {"loop": loop, "card": card, "column": name, "budget_gib": entrant.budget_gib}
        if all(ours + theirs) and all(each["peak_bytes"] <= entrant.budget_gib * GIB for each in ours):
            row |= {
                "seconds": settled_seconds(ours),
                "peer_seconds": settled_seconds(theirs),
                "each_step_seconds": [each["seconds"] for each in ours],
                "ratio": settled_seconds(ours) / settled_seconds(theirs),
                "added_seconds": first_steps_seconds(ours) - first_steps_seconds(theirs),
                "pinned_gib": max(each["pinned_bytes"][-1] for each in ours) / GIB,
            }
        rows.append(row)
    return rows


def main() -> None:
    columns = list(heats("llama-8b-lora", 0, {}))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", nargs="+", choices=BESIDE_PEERS, default=BESIDE_PEERS)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--columns", nargs="+", choices=columns, default=columns)
    parser.add_argument(
        "--rounds", type=int, default=1, help="how many runs of each loop a mean is taken over"
    )
    arguments = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    print("Simulated, on the model GPU.")
    print(
        "| Card | Loop | Column | Budget, GiB | Ours, s | Peer, s | Ratio | First six add, s | Pinned, GiB |"
    )
    rows = []
    for card in arguments.cards:
        for loop in arguments.loops:
            for row in compare(loop, card, arguments.columns, arguments.rounds):
                cells = "| {card} | {loop} | {column} | {budget_gib:.1f} | " + (
                    _FIGURES if "ratio" in row else "failed"
                )
                print(cells.format(**row), "|", flush=True)
                rows.append(row)
            (RESULTS / "cards.json").write_text(json.dumps({"is_simulated": True, "results": rows}))
    for column in arguments.columns:
        if ratios := [row["ratio"] for row in rows if row["column"] == column and "ratio" in row]:
            print(
                f"{column}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
            )
    sys.exit(any("ratio" not in row for row in rows))


if __name__ == "__main__":
    main()
