"""What replaying an update as a CUDA graph needs, checked on a CPU; and replay itself, where there is a GPU."""

import contextlib
from unittest import mock

import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import (
    RECIPES,
    get_stages,
    interrupt_training,
    make_batch,
    make_random_house,
    make_randomized_agents,
    run_cli_json,
    train_in_memory,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import emnav

TASKS = [{"dialog": dialog} for dialog in emnav.STRATEGIES if dialog != "never"]
TASKS += [{"variable_length": True}, {"listener": "sign", "dataset": "cvdn"}]
SMALL = {"preset": "smoke", "length": 2, "turns": 6, "width": 16}
HOST_OPERATORS = ("_local_scalar_dense", "lift_fresh", "nonzero", "unique", "masked_select", "bincount", "aten.equal")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its tensors' shapes and types, and its scalar arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            arguments = tree_map_only(torch.Tensor, lambda tensor: f"{tensor.dtype}{tensor.shape}", (args, kwargs))
            self.calls.append(f"{func} {arguments}")
        return func(*args, **kwargs or {})


def pad_inputs(all_inputs):
    """Return each house's inputs as `make_graphed_step` passes them to the step function."""
    padded = {}

    def record_inputs(config, *buffers):
        padded[config] = [buffer.clone() for buffer in buffers]

    step = emnav.make_graphed_step(record_inputs, all_inputs)
    with mock.patch("torch.cuda.CUDAGraph"), mock.patch("torch.cuda.graph", contextlib.nullcontext):
        for config, inputs in enumerate(all_inputs):
            step(config, *inputs)
    return list(padded.values())


@pytest.fixture(scope="module")
def all_inputs():
    """The large house is first, so that the buffers have to be cleared for the small one."""
    torch.manual_seed(0)
    houses = [make_random_house(1, 70)[1], make_random_house(0, 30)[1]]
    assert all(large > small for large, small in zip(*(house.next_node.shape for house in houses), strict=True))
    return [((house.hop_count == 4).float(), *house) for house in houses]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_updates_in_two_padded_houses_dispatch_the_same_operators_and_read_nothing_back(recipe, task, all_inputs):
    agents = make_randomized_agents(recipe=recipe, **SMALL | task)
    optimizer = emnav.build_optimizer(agents)
    padded = pad_inputs(all_inputs)
    for stage in get_stages(agents.settings):
        records = []
        for inputs in (padded[0], *padded):  # the first update creates Adam's state
            with OperatorRecorder() as recorder:
                log = emnav.train_step(agents, optimizer, stage, stage.configs[0], *inputs)
            assert log["grad_norm"].isfinite()
            records.append(recorder.calls)
        assert records[1] == records[2] and len(records[1]) > 500
        assert not [call for call in records[1] if any(name in call for name in HOST_OPERATORS)]
        assert not [call for call in records[1] if call.startswith("aten.index") and "bool" in call.split("[", 2)[-1]]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_padding_changes_no_loss_or_gradient(recipe, task, all_inputs):
    torch.manual_seed(0)
    agents = make_randomized_agents(recipe=recipe, **SMALL | task).eval()  # sampling would draw by shape
    batch = make_batch(list(range(10)), [20, 25])
    for stage in get_stages(agents.settings):
        results = []
        for _, *house in (all_inputs[1], pad_inputs(all_inputs)[1]):
            rollout = agents.rollout(emnav.House(*house), batch, stage.configs[0], emnav.INTACT)
            log = agents.compute_loss(rollout, stage.configs[0])
            gradients = torch.autograd.grad(log["loss"], list(agents.parameters()), materialize_grads=True)
            results.append((log, gradients))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_padding_is_never_a_start_or_a_goal(all_inputs):
    stage = emnav.get_stages(emnav.configure(pretraining_batch=1000))[0]
    batch = emnav.sample_batch(pad_inputs(all_inputs)[1][0], stage)
    assert max(batch.starts.max(), batch.goals.max()) < len(all_inputs[1][0])


def test_failed_capture_gives_one_line_that_names_the_switch(all_inputs, monkeypatch):
    @contextlib.contextmanager
    def fail_capture(graph):
        yield
        raise RuntimeError("CUDA error: operation failed during capture\nCompile with TORCH_USE_CUDA_DSA")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph", fail_capture)
    with pytest.raises(emnav.InputError, match=r"\A.*--no-cuda-graphs.*during capture.*\Z"):
        emnav.make_graphed_step(lambda *_: {}, all_inputs)(None, *all_inputs[0])


@requires_gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_replayed_updates_match_eager_updates(recipe, task, monkeypatch):
    """Both get the same padded houses, since a sample depends on the shape that it is drawn in."""
    get_house_inputs = emnav.get_house_inputs
    sizes = SMALL | {"generated_houses": 4, "localisation_updates": 7, "movement_updates": 7, "navigation_updates": 7}
    replayed, replayed_updates = train_in_memory(emnav, "cuda", True, recipe=recipe, **sizes | task)
    monkeypatch.setattr(emnav, "get_house_inputs", lambda *args: pad_inputs(get_house_inputs(*args)))
    eager, eager_updates = train_in_memory(emnav, "cuda", False, recipe=recipe, **sizes | task)
    logs = ([log for *_, log in updates] for updates in (replayed_updates, eager_updates))
    torch.testing.assert_close(*logs, atol=1e-2, rtol=1e-2)
    weights = [torch.nn.utils.parameters_to_vector(each.agents.parameters()) for each in (replayed, eager)]
    assert (weights[0] - weights[1]).abs().mean() < 1e-5


@requires_gpu
def test_run_resumes_and_logs_under_replay(tmp_path, capsys, monkeypatch):
    argv = ["--preset", "smoke", "--device", "cuda:0", "--cuda-graphs", "--movement-updates", 8, "--out"]
    whole = run_cli_json(capsys, *argv, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        interrupt_training(patch, 6)
        emnav.main([*argv, tmp_path / "resumed"])
    assert run_cli_json(capsys, *argv, tmp_path / "resumed")["curves"] == whole["curves"]
    logs = [emnav.load(tmp_path / name / "checkpoint.pt")["log"] for name in ("whole", "resumed")]
    assert [row["loss"] for row in logs[0]] == pytest.approx([row["loss"] for row in logs[1]], abs=1e-2)
    assert len({row["loss"] for row in logs[0]}) == len(logs[0]) == 12


@requires_gpu
def test_nan_stops_a_replayed_run(tmp_path, capsys):
    argv = ["--preset", "smoke", "--device", "cuda", "--cuda-graphs", "--pretraining-rate", 1e9, "--out", tmp_path]
    with pytest.raises(SystemExit, match="^2$"):
        emnav.main([*argv, "--localisation-updates", 40])
    assert "non-finite gradient norm" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in emnav.load(tmp_path / "checkpoint.pt")["agents"].values())


@requires_gpu
def test_absent_gpu_index_gives_one_line(capsys):
    assert "--device cuda:99" in capture_cli_error(capsys, emnav.main, "--device", "cuda:99")
