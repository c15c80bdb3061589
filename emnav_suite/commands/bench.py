"""Time training updates, learning included, and print the speed as one line of JSON.

Any setting of the script's `train`, such as --layers, --recipe or --memory, may follow.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import emnav
import gridworld
from emnav_suite.data.layout import get_graph_path
from emnav_suite.runs.spec import parse_spec

COMMONEST_COUNT = 10
# These allocate, rename or read back a tensor.
NO_KERNEL = re.compile("_unsafe_view|_local_scalar_dense|(new_)?empty(_like|_strided)?")


class LaunchCounter(TorchDispatchMode):
    """Counts the operators that compute, on any device. On a GPU each launches at least one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if func.namespace == "aten" and not is_view and not NO_KERNEL.fullmatch(name):
            self.counts[name] += 1
        return func(*args, **kwargs or {})


def count_launches(update: Callable[[], object]) -> Counter[str]:
    with LaunchCounter() as counter:
        update()
    return counter.counts


def bench_emnav(
    settings: emnav.Settings, graph: Path, device: torch.device, use_graphs: bool, update_count: int
) -> dict[str, Any]:
    """Time the joint stage in `emnav.run_training_loop`, after every GameConfig is warmed up."""
    torch.manual_seed(settings.seed)
    model = emnav.get_model(settings.recipe)
    stages = model.get_stages(settings)
    emnav.check_input(stages, "these settings train nothing, so there is no update to time")
    stage = stages[-1]
    nav_graph = emnav.load_nav_graph(graph)
    views = torch.randn(len(nav_graph.graph), emnav.VIEW_COUNT, emnav.FEATURE_DIM)
    house = emnav.build_house(nav_graph, views, device)
    weights = (house.hop_count == house.hop_count.clamp(*stage.hops)).float()
    if not weights.any():
        raise emnav.InputError(f"{graph}: no two viewpoints are {stage.hops[0]} to {stage.hops[1]} hops apart")
    agents = model.Agents(settings).to(device)
    optimizer = emnav.build_optimizer(agents)

    configs = list(dict.fromkeys(stage.configs))
    warm_up_count = len(configs) if use_graphs else 1  # each config runs eagerly once, and is captured
    stage = stage._replace(configs=list(itertools.islice(itertools.cycle(configs), warm_up_count + update_count)))
    rows = emnav.run_training_loop(agents, optimizer, [(stage, [(weights, *house)])], 0, use_graphs)
    list(itertools.islice(rows, warm_up_count))[-1][2]["loss"].item()  # `item` waits for a GPU to finish
    start_time = time.perf_counter()
    list(rows)[-1][2]["loss"].item()
    seconds = time.perf_counter() - start_time

    update = partial(emnav.train_step, agents, optimizer, stage, configs[0], weights, *house)
    launches = count_launches(update)
    with sdpa_kernel(SDPBackend.MATH):  # what a device with no fused attention would launch. CPUs and CUDA have one
        unfused = count_launches(update)
    return {
        "episodes_per_second": update_count * stage.batch_size / seconds,
        "launches_per_update": launches.total(),
        "launches_without_fused_attention": unfused.total(),
        "commonest": dict(launches.most_common(COMMONEST_COUNT)),
        "device": str(device),
        "cuda_graphs": use_graphs,
    }


def bench_baseline(script: Path, graph: Path, layers: int, device: torch.device) -> float:
    """Return the `episodes_per_second` in the last line that another script prints, with the same threads."""
    argv = [sys.executable, str(script), str(graph), "--layers", str(layers), "--device", str(device)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.run(argv, env=environment, capture_output=True, text=True)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise emnav.InputError(f"{script}: exit status {process.returncode}: {cause}")
    with emnav.wrap_parse_errors(script, "not printing episodes_per_second as a last JSON line"):
        return float(json.loads(process.stdout.splitlines()[-1])["episodes_per_second"])


def bench_gridworld(settings: gridworld.Settings, update_count: int) -> dict[str, Any]:
    trainer = gridworld.Trainer(gridworld.AgentPairs(settings, gridworld.read_maze(settings.maze)))
    step_count = trainer.train_step(0)[0].action.numel()  # also a warm-up
    start_time = time.perf_counter()
    for update in range(1, update_count + 1):
        trainer.train_step(update % settings.update_count)
    return {"steps_per_second": update_count * step_count / (time.perf_counter() - start_time)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    papers = parser.add_subparsers(required=True, dest="paper", metavar="emnav|gridworld")
    navigation = papers.add_parser("emnav", help="the navigation stage's update in one house, on random features")
    add = navigation.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="only connectivity/ is read")
    add("--scan", required=True, metavar="ID", help="the house")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, default=False)
    add("--baseline", type=Path, metavar="FILE", help="also run this script, and give the ratio")
    add("--threads", type=int, default=4, metavar="N", help="the most CPU threads to use")
    maze = papers.add_parser("gridworld", help="environment steps, summed over the pairs")
    for paper, updates in (navigation, 21), (maze, 200):
        paper.add_argument("--updates", type=int, default=updates, metavar="N", help="how many to time")
        paper.add_argument("--json", action="store_true", help="changes nothing: the result is always JSON")
        paper.epilog = __doc__.splitlines()[-1]
    parser.set_defaults(extra_args=[])


def run(args: argparse.Namespace) -> None:
    emnav.check_input(args.updates > 0, f"--updates must be at least 1, not {args.updates}")
    settings = parse_spec(args.paper, None, args.extra_args).configure()
    if args.paper == "emnav":
        torch.set_num_threads(max(1, min(args.threads, torch.get_num_threads())))
        graph = get_graph_path(args.data, args.scan)
        device = emnav.choose_device(args.device)
        result = bench_emnav(settings, graph, device, args.cuda_graphs and device.type == "cuda", args.updates)
        if args.baseline:
            baseline = bench_baseline(args.baseline, graph, settings.layers, device)
            result.update(baseline_episodes_per_second=baseline, ratio=result["episodes_per_second"] / baseline)
    else:
        was_flushing = sys.float_info.min / 2 == 0
        torch.set_num_threads(1)  # these two as in gridworld.main
        torch.set_flush_denormal(True)
        try:
            result = bench_gridworld(settings, args.updates)
        finally:
            torch.set_flush_denormal(was_flushing)  # the mode changes NumPy's and Python's arithmetic too
    print(json.dumps(result))
