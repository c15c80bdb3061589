"""Every command that takes a device, with `--device cuda` leading to the mock GPU of strict_device.py."""

import contextlib
import functools
import io
import json
import multiprocessing
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import interrupt_training
from suite_helpers import capture_output
from torch.utils import backend_registration

import emnav
from emnav_suite.__main__ import main as suite_main
from emnav_suite.data.layout import get_graph_path

CORRIDOR = Path(__file__).parent / "cases" / "corridor"
# The mock GPU is slow, by the operator.
SMALL = ["--preset", "smoke", "--generated-houses", 2, "--length", 2, "--localisation-updates", 1]
SMALL += ["--movement-updates", 2, "--navigation-updates", 1]
BENCH = ["bench", "emnav", "--data", CORRIDOR, "--scan", "hall", "--updates", 1]


def run_on_device(main, argv, interrupt_update=None):
    """Run a command in the worker. Returns its exit status, its stdout and its kernel launch count."""
    import strict_device

    def choose_device(name):
        return strict_device.DEVICE if name == "cuda" else torch.device("cpu")

    stdout = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(stdout), strict_device.activate() as mode:
        patch.setattr(emnav, "choose_device", choose_device)
        if interrupt_update:
            interrupt_training(patch, interrupt_update)
        try:
            status = main([*map(str, argv), "--device", "cuda"]) or 0
        except SystemExit as error:
            status = error.code
    return SimpleNamespace(status=status, stdout=stdout.getvalue(), launches=mode.launches.total())


@pytest.fixture(scope="module")
def worker():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot define a device in Python")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def run_json_on_device(worker):
    def run_json(main, *argv):
        result = worker(run_on_device, main, [*argv, "--json"])
        assert result.status == 0 and result.launches > 100
        return json.loads(result.stdout)

    return run_json


@pytest.fixture(scope="module")
def trained_run(run_json_on_device, tmp_path_factory):
    run = tmp_path_factory.mktemp("device") / "run"
    return run, run_json_on_device(emnav.main, "train", *SMALL, "--out", run)


def add_across_devices():
    import strict_device

    with strict_device.activate():
        torch.ones(2, device=strict_device.DEVICE) + torch.ones(2)


def test_strict_device_rejects_a_cpu_operand(worker):
    with pytest.raises(RuntimeError, match="same device"):
        worker(add_across_devices)


def test_train_records_its_device_and_saves_cpu_tensors(trained_run):
    run, metrics = trained_run
    assert metrics["device"] == "strict:0"
    checkpoint = torch.load(run / "checkpoint.pt", weights_only=True)  # the mock GPU's tensors are saved as CUDA's
    assert {weight.device.type for weight in checkpoint["agents"].values()} == {"cpu"}


def test_train_resumes_on_the_device(worker, run_json_on_device, trained_run, tmp_path):
    command = ["train", *SMALL, "--out", tmp_path]
    assert worker(run_on_device, emnav.main, command, 2).status == 130
    assert sum(map(len, emnav.load(tmp_path / "checkpoint.pt")["curves"].values())) == 2
    run_json_on_device(emnav.main, *command)
    resumed, whole = (emnav.load(run / "checkpoint.pt")["agents"] for run in (tmp_path, trained_run[0]))
    torch.testing.assert_close(resumed, whole)


def test_eval_and_show_give_what_training_gave(run_json_on_device, trained_run):
    run, metrics = trained_run
    assert run_json_on_device(emnav.main, "eval", run)["NE"] == metrics["val_unseen"]["NE"]
    assert run_json_on_device(emnav.main, "show", run)["dialog"] == metrics["example"]
    scrambled = run_json_on_device(emnav.main, "eval", run, "--channel", "scrambled", "--start", "unknown")
    assert scrambled["NE"] != metrics["val_unseen"]["NE"]


@pytest.mark.parametrize(
    "options",
    [
        "--variable-length --turns 2",
        "--dialog soft --views different --frozen-speakers --turns 2",
        "--dialog fifth --dataset cvdn --turns 6",
        "--dialog never",
        "--recipe improved --variable-length --layers 0 --turns 2",
        "--recipe improved --dialog soft --turns 2",
    ],
)
def test_train_variants_stay_on_the_device(run_json_on_device, tmp_path, options):
    assert run_json_on_device(emnav.main, "train", *SMALL, *options.split(), "--out", tmp_path)["device"] == "strict:0"


def test_all_passes_its_device_to_the_navigation_jobs_and_one_runs_there(worker, capsys, tmp_path):
    options = ["--preset", "smoke", "--only", "table1", "--only", "gridworld", "--out", tmp_path, "--device", "cuda"]
    jobs = [shlex.split(line) for line in json.loads(capture_output(capsys, "all", *options, "--list", "--json"))]
    jobs = [argv[argv.index("job") :] for argv in jobs]
    assert {(argv[1], "cuda" in argv) for argv in jobs} == {("emnav", True), ("gridworld", False)}
    job = next(argv for argv in jobs if argv[1] == "emnav")
    assert worker(run_on_device, suite_main, [*job, *SMALL, "--turns", 2]).status == 0
    [metrics] = tmp_path.rglob("metrics.json")
    assert emnav.load(metrics)["device"] == "strict:0"


def count_update_launches():
    import strict_device

    settings = emnav.Settings()
    nav_graph = emnav.load_nav_graph(get_graph_path(CORRIDOR, "hall"))
    with strict_device.activate() as mode:
        house = emnav.build_house(nav_graph, torch.randn(5, emnav.VIEW_COUNT, emnav.FEATURE_DIM), strict_device.DEVICE)
        agents = emnav.Agents(settings).to(strict_device.DEVICE)
        optimizer = emnav.build_optimizer(agents)
        stage = emnav.get_stages(settings)[-1]
        weights = (house.hop_count == 4).float()
        for _ in range(2):  # the first also sets up Adam
            mode.launches.clear()
            mode.host_syncs.clear()
            emnav.train_step(agents, optimizer, stage, stage.configs[0], weights, *house)
    return mode.launches.total(), mode.host_syncs


def test_bench_counts_the_launches_that_the_device_sees(worker, run_json_on_device, capsys):
    launches, host_syncs = worker(count_update_launches)
    assert not host_syncs
    assert run_json_on_device(suite_main, *BENCH)["launches_per_update"] == launches
    # The mock GPU has no fused attention.
    on_cpu = json.loads(capture_output(capsys, *BENCH, "--device", "cpu"))
    assert on_cpu["launches_without_fused_attention"] == launches


def encode_images_on_device(directory):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    model.pretrained_cfg = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    with mock.patch.dict(sys.modules, timm=SimpleNamespace(create_model=lambda *_, **__: model)):
        return run_on_device(suite_main, ["data", "images", directory])


def test_data_images_projects_and_encodes_on_the_device(worker, tmp_path):
    directory = shutil.copytree(CORRIDOR, tmp_path / "data")
    skybox = directory / "images" / "hall" / "matterport_skybox_images"
    skybox.mkdir(parents=True)
    for face in range(6):
        pytest.importorskip("PIL.Image").new("RGB", (8, 8), (255, 0, 51)).save(skybox / f"room_a_skybox{face}_sami.jpg")
    result = worker(encode_images_on_device, directory)
    [(_, _, views)] = emnav.read_panoramas(directory / "features.tsv")
    assert result.launches and abs(views - [1, 0, 0.2]).max() < 0.02


# A real GPU's failures, simulated on the CPU.


def raise_error(error, *_, **__):
    raise error


class NoKernels(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "cuda" in str((kwargs or {}).get("device")):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with ...")
        return func(*args, **kwargs or {})


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """CUDA calls such a GPU available, and fails at its first kernel."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with NoKernels():
        yield


def test_choose_device_falls_back_from_an_unsupported_gpu_only_for_auto(unsupported_gpu, capsys):
    assert emnav.choose_device("auto") == torch.device("cpu")
    [line] = capsys.readouterr().err.splitlines()
    assert "no kernel image" in line and "CPU" in line
    assert "no kernel image" in capture_cli_error(capsys, suite_main, *BENCH, "--device", "cuda")


@pytest.mark.parametrize("script", ["emnav", "suite"])
def test_main_reports_out_of_memory_in_one_line(script, monkeypatch, capsys, tmp_path):
    error = torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation")
    monkeypatch.setattr(emnav, "play", functools.partial(raise_error, error))
    main, argv = (emnav.main, ["train", *SMALL, "--out", tmp_path]) if script == "emnav" else (suite_main, BENCH)
    try:
        status = main([*map(str, argv), "--device", "cpu"])
    except SystemExit as error:
        status = error.code
    stderr = capsys.readouterr().err
    assert status == 2
    assert "out of memory" in stderr.splitlines()[-1] and "See the documentation" not in stderr
