"""Time against peak memory, for us and the peers. Each has its own process, and they step in turn.

The peers and our budgets run in two heats, each beside plain PyTorch, since all at once would take 22 GB. A
ratio is that of the mean steps, with its 95% confidence interval. For our own contenders alone:

    compare.py --models llama --heats ours --shares 1/3 1/10 --entered-each-step ample --steps 40 --no-plot
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from peers import Trainee
from turns import MIB, RESULTS, EnteredEachStep, describe_ratio, load, mean_ratio, save, take_turns, times
from workloads import WORKLOADS

import superneurons
from superneurons._cli.contest import Contender

WARM_UP = 3
"""The first step is recorded, and the next two each make a plan."""
AMPLE = "ours, ample"
WITHOUT_PAGING = ["offload", "recompute"]
"""For the floor, which then shows how far activations alone can give way."""
EACH_STEP = ", entered each step"


def techniques_for(share: str) -> list[str] | None:
    return WITHOUT_PAGING if share in ("ample", "floor") else None


def run_heat(contenders: dict[str, Contender], steps: int, budgets: dict[str, int]) -> dict[str, dict]:
    take_turns(contenders, WARM_UP + steps)
    endings = {name: contender.finish() for name, contender in contenders.items()}
    rows = {}
    for name, contender in contenders.items():
        digest, report = endings[name]
        rows[name] = {
            "budget_bytes": budgets.get(name),
            "peak_bytes": contender.results[-1].peak_bytes,
            "same_bits": digest == endings["plain"][0],
            "first_step_seconds": contender.results[0].seconds,
            "seconds": times(contender, WARM_UP),
            "report": report and str(report),
            "predicted_peak_bytes": report and report._prediction.peak_bytes,
            "predicted_seconds": report and report._prediction.step_seconds,
            "predicted_ample_seconds": report and report._prediction.forecasts[-1].step_seconds,
        }
    return rows


def run_peers(build: Callable[[str], Trainee], peers: list[str], steps: int, device: torch.device) -> dict:
    with ExitStack() as stack:
        contenders = {
            peer: stack.enter_context(Contender(partial(build, peer), device)) for peer in ("plain", *peers)
        }
        return run_heat(contenders, steps, {})


def run_ours(
    build: Callable[[], Trainee], shares: list[str], each_step: list[str], steps: int, device: torch.device
) -> dict:
    with ExitStack() as stack:
        names = ("plain", AMPLE, *(f"ours, {share}" for share in shares))
        contenders = {name: stack.enter_context(Contender(build, device)) for name in names}
        held = {name: contender.held_bytes() for name, contender in contenders.items()}
        step_bytes = contenders["plain"].step().peak_bytes - held["plain"]
        print(f"It holds {held['plain'] // MIB} MiB, and its step memory is {step_bytes // MIB} MiB.")
        budgets = {AMPLE: held[AMPLE] + 2 * step_bytes}
        contenders[AMPLE].enter_budget(budgets[AMPLE], techniques=techniques_for("ample"))
        for share in shares:
            name = f"ours, {share}"
            if share == "floor":
                for _ in range(WARM_UP):
                    contenders[AMPLE].step()
                budgets[name] = contenders[AMPLE].report().smallest_budget_bytes
            else:
                budgets[name] = held[name] + step_bytes // int(share.removeprefix("1/"))
            contenders[name].enter_budget(budgets[name], techniques=techniques_for(share))
            try:
                contenders[name].step()
            except superneurons.BudgetError:
                print(f"{share} of the step memory is below our floor.")
                contenders.pop(name).close()
        for share in each_step:
            if (name := f"ours, {share}") in contenders:
                budgets[name + EACH_STEP] = budgets[name]
                options = {"device": device, "techniques": techniques_for(share)}
                contenders[name + EACH_STEP] = stack.enter_context(
                    Contender(partial(EnteredEachStep, build, budgets[name], **options), device)
                )
        return run_heat(contenders, steps, budgets)


def show(rows: dict[str, dict]) -> None:
    references = [name for name in ("plain", AMPLE) if name in rows]
    print("| | budget MiB | peak MiB | step s |", *(f"÷ {name} |" for name in references), "same bits |")
    for name, row in rows.items():
        ratios = (describe_ratio(row["seconds"], rows[other]["seconds"]) for other in references)
        budget = row["budget_bytes"] // MIB if row["budget_bytes"] else ""
        cells = (name, budget, row["peak_bytes"] // MIB, f"{statistics.mean(row['seconds']):.2f}", *ratios)
        print("|", *(f"{cell} |" for cell in cells), "yes |" if row["same_bits"] else "no |")
    print(f"The peaks add up to {sum(row['peak_bytes'] for row in rows.values()) // MIB} MiB.", flush=True)
    for name, row in rows.items():
        if name.endswith(EACH_STEP):
            inside = rows[name.removesuffix(EACH_STEP)]
            print(f"{name}: {describe_ratio(row['seconds'], inside['seconds'])} times staying inside")
        if row["report"]:
            peak = row["predicted_peak_bytes"] / row["peak_bytes"]
            seconds = row["predicted_seconds"] / statistics.mean(row["seconds"])
            # Ops are timed in the first steps, and the machine's speed drifts. A slowdown is free of that.
            slowdown = row["predicted_seconds"] / row["predicted_ample_seconds"]
            slowdown /= mean_ratio(row["seconds"], rows[AMPLE]["seconds"])
            print(
                f"{name}: simulated ÷ measured is {peak:.3f} for the peak, {seconds:.2f} for the time "
                f"and {slowdown:.2f} for the slowdown"
            )


def points_of(rows: dict[str, dict]) -> dict[str, tuple[float, float]]:
    return {
        name: (row["peak_bytes"] / MIB, mean_ratio(row["seconds"], rows["plain"]["seconds"]))
        for name, row in rows.items()
        if not name.endswith(EACH_STEP)
    }


def plot(results: dict) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for panel, (model, heats) in zip(panels, results.items(), strict=True):
        ours = sorted(point for name, point in points_of(heats.get("ours", {})).items() if name != "plain")
        panel.plot([peak for peak, _ in ours], [ratio for _, ratio in ours], "o-", label="superneurons")
        for (name, point), marker in zip(points_of(heats.get("peers", {})).items(), "s^vDP", strict=False):
            panel.plot(*point, marker, label=name)
        panel.set(title=model, xlabel="peak, MiB")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("step time ÷ plain PyTorch's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(RESULTS / "compare.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--heats", nargs="+", choices=("peers", "ours"), default=["peers", "ours"])
    parser.add_argument("--peers", nargs="*", default=["checkpoint", "selective", "compile"])
    parser.add_argument("--shares", nargs="*", default=["1/3", "1/5", "floor"], help="of the step memory")
    parser.add_argument(
        "--entered-each-step",
        nargs="*",
        default=[],
        metavar="SHARE",
        help='"ample" or any of the shares, to be run again with the `with` around each step',
    )
    parser.add_argument("--steps", type=int, default=9, help=f"timed steps, after {WARM_UP} that aren't")
    parser.add_argument("--no-plot", action="store_true", help="the plot needs matplotlib")
    arguments = parser.parse_args()
    peers, shares, device, scale = arguments.peers, arguments.shares, arguments.device, 1
    if unknown := set(arguments.entered_each_step) - {"ample", *shares}:
        parser.error(f"--entered-each-step has {', '.join(sorted(unknown))}, which --shares lacks")
    if device.type == "cuda":
        peers = [*peers, "save_on_cpu"]
        # A heat's contenders share the card, and 24 GiB is plenty for them at scale 1.
        scale = max(torch.cuda.mem_get_info(device)[0] // (24 << 30), 1)

    results = load("compare", device)  # so that heats can be measured one at a time
    for model in arguments.models:
        build = partial(Trainee, model, device=device, scale=scale)
        heats = {
            "peers": partial(run_peers, build, peers),
            "ours": partial(run_ours, partial(build, "plain"), shares, arguments.entered_each_step),
        }
        for heat in arguments.heats:
            print(f"\n{model}, {heat}:")
            rows = results.setdefault(model, {})[heat] = heats[heat](arguments.steps, device)
            show(rows)
            save("compare", results, device)
    if not arguments.no_plot:
        plot(results)


if __name__ == "__main__":
    main()
