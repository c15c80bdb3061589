"""Houses, agents, data directories and short runs for the tests of both navigation recipes."""

import base64
import importlib.util
import itertools
import json
import sys
import zlib

import networkx as nx
import numpy as np
import torch

import emnav

RECIPES = ("paper", "improved")
TINY = ["--preset", "smoke", "--device", "cpu", "--length", 2, "--width", 16]
torch.set_num_threads(1)


def make_random_house(seed=0, node_count=40):
    nav_graph = emnav.generate_nav_graph(np.random.default_rng(seed), node_count)
    return nav_graph, emnav.build_house(nav_graph, torch.randn(len(nav_graph.graph), 36, 64))


def make_nav_graph(positions, edges):
    graph = nx.Graph()
    graph.add_nodes_from(positions)
    graph.add_edges_from(edges)
    return emnav.NavGraph(graph, positions)


def make_agents(**overrides):
    settings = emnav.configure(**overrides)
    return emnav.get_model(settings.recipe).Agents(settings)


def make_randomized_agents(**overrides):
    """Zero-initialised branches and nearly unread memory segments would hide leaks and cache faults."""
    agents = make_agents(**overrides)
    with torch.no_grad():
        for name, weight in agents.named_parameters():
            if not weight.any() or "segment_bias" in name:
                weight.normal_(0, 0.5 if "layers" in name and agents.settings.recipe == "improved" else 0.1)
            if "dial_enc.symbol_embedding" in name:
                weight.normal_()
    return agents


def get_stages(settings):
    return emnav.get_model(settings.recipe).get_stages(settings)


def make_batch(starts, goals, heading=0.0):
    return emnav.EpisodeBatch(torch.tensor(starts), torch.full((len(starts),), heading), torch.tensor(goals))


def make_true_mask(count):
    return torch.ones(count, dtype=torch.bool)


def build_houses(data, device="cpu"):
    return emnav.build_houses(data, [emnav.fit_whitening(data, features) for features in data.features], device)


def run_train_step(agents, house, stage):
    optimizer = emnav.build_optimizer(agents)
    for group in optimizer.param_groups:
        group["lr"].fill_(1e-3)
    return emnav.train_step(agents, optimizer, stage, stage.configs[0], (house.hop_count == 4).float(), *house)


def train_in_memory(script=emnav, device="cpu", use_graphs=False, **overrides):
    """Return the evaluator of a run with no directory, and each update's (stage, number, log)."""
    settings = script.configure(**{"generated_houses": 6} | overrides)
    model = script.get_model(settings.recipe)
    data = script.load_data(None, settings)
    houses = build_houses(data, device)
    torch.manual_seed(settings.seed)
    agents = model.Agents(settings).to(device)
    curriculum = [(stage, script.get_house_inputs(stage, data, houses)) for stage in model.get_stages(settings)]
    updates = list(script.run_training_loop(agents, script.build_optimizer(agents), curriculum, 0, use_graphs))
    return script.Evaluator(agents, data, houses, settings), updates


def get_success_rate(evaluator, start="known", channel="intact"):
    episodes = evaluator.data.episodes["val_unseen"]
    return evaluator.evaluate_navigation(episodes, start, emnav.CHANNELS[channel])[0]["SR"]


def run_cli_json(capsys, *argv):
    capsys.readouterr()
    emnav.main([*argv, "--json"])
    return json.loads(capsys.readouterr().out)


def import_source(source, path):
    """Import `source` as the script at `path`, under a module name of its own."""
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("edited_emnav", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclass looks the module up
    exec(compile(source, spec.origin, "exec"), vars(module))  # no bytecode is cached between edits
    return module


def edit_json(path, modify):
    content = json.loads(path.read_text())
    modify(content)
    path.write_text(json.dumps(content))


def write_features(path, panoramas, dtype="<f4"):
    rows = [
        f"{scan}\t{viewpoint}\t640\t480\t60\t{base64.b64encode(views.astype(dtype).tobytes()).decode()}\n"
        for scan, viewpoint, views in panoramas
    ]
    path.write_text("".join(rows))


def map_features(directory, transform):
    """Replace each panorama of features.tsv with `transform(scan, views)`."""
    path = directory / "features.tsv"
    write_features(path, [(scan, name, transform(scan, views)) for scan, name, views in emnav.read_panoramas(path)])


def write_dataset(directory, hop_count=5, width=24, **split_scans):
    """Write R2R and CVDN files whose houses are corridors n0 to n17, with features that depend on the scan id.

    Each split has a house, unless it is None, and three episodes of `hop_count` hops. The ids of val_unseen start at
    10, and those of val_seen at 20. CVDN has no training split.
    """
    split_scans = {"train": "north", "val_unseen": "south", "val_seen": "north"} | split_scans
    viewpoints = [f"n{index}" for index in range(18)]
    graph = [
        {
            "image_id": viewpoint,
            "pose": [1, 0, 0, 2 * index, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1],
            "included": True,
            "unobstructed": [abs(index - other) == 1 for other in range(len(viewpoints))],
        }
        for index, viewpoint in enumerate(viewpoints)
    ]
    files = {}
    panoramas = {}
    for split_index, (split, scan) in enumerate(split_scans.items()):
        if scan is None:
            continue
        rng = np.random.default_rng(zlib.crc32(scan.encode()))
        panoramas[scan] = [(scan, viewpoint, rng.normal(size=(36, width))) for viewpoint in viewpoints]
        paths = {10 * split_index + start: viewpoints[start : start + hop_count + 1] for start in range(3)}
        files[f"connectivity/{scan}_connectivity.json"] = graph
        files[f"r2r/R2R_{split}.json"] = [
            {"scan": scan, "path_id": id, "path": path, "heading": 0} for id, path in paths.items()
        ]
        if split != "train":
            files[f"cvdn/{split}.json"] = [
                {"scan": scan, "inst_idx": id, "game_idx": id, "start_pano": {"pano": path[0], "heading": 0}}
                | {"planner_path": path, "player_path": path[:1], "end_panos": ["n17"], "nav_history": []}
                for id, path in paths.items()
            ]
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    write_features(directory / "features.tsv", itertools.chain(*panoramas.values()))
    return directory


def interrupt_training(monkeypatch, update_count, script=emnav):
    """Raise KeyboardInterrupt once, after `update_count` updates are saved. Returns the counter of all updates."""
    run_training_loop = script.run_training_loop
    counter = itertools.count(1)

    def run_until_interrupt(*args):
        for update in run_training_loop(*args):
            yield update
            if next(counter) == update_count:
                raise KeyboardInterrupt

    monkeypatch.setattr(script, "SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(script, "run_training_loop", run_until_interrupt)
    return counter
