import json
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import torchznn as tz
from torchznn.experiments.runtime import catalog, processes, run_folder
from torchznn.experiments.runtime.overrides import quoted
from torchznn.experiments.runtime.run_folder import Run

CPU = torch.device("cpu")


def test_a_run_fills_its_folder(invoke):
    status, output = invoke("simulate", "toy", "rate=2", "draw=true", "plant.note='[red]x'")
    (folder,) = Path("logs/simulate").iterdir()
    assert status == 0 and folder.name in output and "0.1353" in output
    assert "[red]x" in output and "WARNING: Mind the gap.\n" in output
    metrics = json.loads((folder / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["residual"] == pytest.approx(math.exp(-2)) and metrics["lost"] is None
    assert OmegaConf.load(folder / "config.yaml").rate == 2

    events = EventAccumulator(str(folder)).Reload()
    assert [event.value for event in events.Scalars("error/residual")] == pytest.approx(
        [math.exp(-k / 2) for k in range(5)]
    )
    assert events.Scalars("final/residual")[0].value == pytest.approx(math.exp(-2))
    assert events.Images("figures/error")[0].encoded_image_string == (folder / "error.png").read_bytes()
    content = events.PluginTagToContent("hparams")
    settings = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    assert settings["rate"].number_value == 2 and settings["experiment"].string_value == "toy"


def test_the_seed_decides_random_numbers(invoke):
    def noise(seed):
        invoke("simulate", "toy", f"seed={seed}", "hydra.run.dir=out")
        return json.loads(Path("out/metrics.json").read_text())["noise"]

    assert noise(3) == noise(3) != noise(4)


def test_two_runs_started_at_once_have_their_own_folders(start):
    pair = [start("simulate", "toy", f"rate={rate}") for rate in (1, -1)]
    outputs = [process.communicate(timeout=120)[0] for process in pair]
    assert [process.returncode for process in pair] == [0, 1]
    assert outputs[1] == "Error: rate must be a positive number; got -1.0.\n"
    assert sorted(OmegaConf.load(file).rate for file in Path("logs/simulate").glob("*/config.yaml")) == [-1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "model=gzn"], "There is no model=gzn. Did you mean gznn? Choose from"),
        (["simulate", "modle=gznn"], "There is no setting modle. Did you mean model?"),
        (["simulate", "model.gian=3"], "There is no setting model.gian. Did you mean model.gain?"),
        (["simulate", "gain=3"], "Did you mean model.gain?"),
        (["simulate", "timescale=real"], "timescale= goes with experiment=clifford_"),
        (["simulate", "noise=null"], "Leave it out"),
        (["simulate", "model"], "'model' is not of the form key=value"),
        (["simulate", "model=gznn,dznn"], "Add -m"),
        (["simulate", "model=etuni"], "other command: python train.py model=etuni"),
        (["simulate", "experiment=orbit_control"], "other command: python train.py experiment=orbit_control"),
        (["train", "problem=glme2"], "other command: python simulate.py problem=glme2"),
        (["train", "data=file"], "data.path has no default"),
        (["simulate", "toy", "device=gpu"], "device=gpu is not available. Choose from auto, cpu"),
        (["simulate", "toy", "device=cuda:99"], "device=cuda:99 is not available"),
        (["simulate", "toy", "seed=one"], "seed must be a whole number"),
        (["simulate", "toy", "draw=maybe"], "draw must be true or false"),
        (["simulate", "toy", "plant=3"], "plant is a section; set one of plant.note"),
        (["simulate", "toy", "samples=many"], "samples must be a whole number; got 'many'"),
        (["train", "fit.epochs=2.5"], "fit.epochs must be a whole number; got 2.5"),
        (["train", "data.example=[a,1]"], "data.example must be a list in brackets, and each item a number"),
        (["train", "+callbacks.mine=3"], "callbacks takes a Lightning Callback"),
        (["train", "+callbacks.mine._target_=no.Such"], "no.Such"),
        (["train", "+trainer.epochs=3"], "The trainer cannot be built from these settings"),
        (["simulate", "toy", "samples=-1"], "error.txt"),
        (["simulate", "toy", "objective=cost"], "objective=cost is not among the metrics"),
        (["simulate", "toy", "task=nothing.here"], "task=nothing.here must be module.function"),
    ],
)
def test_bad_input_ends_with_one_line(invoke, arguments, message):
    status, output = invoke(*arguments)
    assert status == 1 and output.startswith("Error: ") and message in output and "\n" not in output


def test_a_missing_launcher_names_its_extra(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_plugins.hydra_joblib_launcher", None)
    status, output = invoke("simulate", "-m", "hydra/launcher=joblib")
    assert status == 1 and "'sweeps' extra" in output


def test_a_failed_solve_keeps_its_partial_result(invoke):
    status, output = invoke("simulate", "toy", "task=toy_tasks.diverge", "hydra.run.dir=out")
    assert status == 1 and "It diverged. The result up to there is in" in output
    assert tz.load("out/partial.npz").y.tolist() == [[1], [2]] and Path("out/partial.png").exists()


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("größe (1).csv", "größe (1).csv"),
        ("2+sin(t)", "2+sin(t)"),
        ("a=b/it's.csv", "a=b/it's.csv"),
        ("[Time (s),Heater 1,3]", ["Time (s)", "Heater 1", 3]),
        ("[[1,max(t,0)],[cos(t),2.5]]", [[1, "max(t,0)"], ["cos(t)", 2.5]]),
        ("1e-3", 1e-3),
    ],
)
def test_values_need_no_quotes_beyond_the_shells(typed, value):
    assert OverridesParser.create().parse_override(quoted(f"key={typed}")).value() == value


@pytest.mark.parametrize("command", catalog.COMMANDS)
def test_help_describes_the_commands_own_choices(invoke, command):
    status, output = invoke(command, "--help")
    assert status == 0 and ("orbit_control  " in output) == ("rknn  " in output) == (command == "train")
    for group in catalog.groups(command):
        for option, description in catalog.options(command, group).items():
            assert description and description in output, f"conf/{group}/{option}.yaml must begin with a comment"


def test_each_experiment_belongs_to_one_command():
    listed = [name for command in catalog.COMMANDS for name in catalog.options(command, "experiment")]
    assert sorted(listed) == sorted(file.stem for file in (catalog.CONFIGS / "experiment").glob("[!_]*.yaml"))


def test_progress_without_a_terminal(tmp_path, monkeypatch, capsys):
    with Run(tmp_path, CPU).progress("Solving") as advance:
        advance(0.1)
        monkeypatch.setattr(run_folder, "LOG_PERIOD", 0)
        advance(0.4)
    assert capsys.readouterr().err == "Solving: 40%\n"


def test_a_long_curve_is_thinned_and_keeps_its_end(tmp_path):
    run = Run(tmp_path, CPU)
    run.curve("error/residual", torch.arange(5000.0).reshape(2500, 2))
    assert pickle.loads(pickle.dumps(run)).folder == tmp_path
    run.close()
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("error/residual")
    assert len(points) <= run_folder.MAX_CURVE_POINTS + 1 and (points[-1].step, points[-1].value) == (2499, 4999)


def test_trainer_options_follow_the_device_and_the_sweep(tmp_path):
    assert Run(tmp_path, torch.device("cuda:1")).trainer_options({}) == {"accelerator": "cuda", "devices": [1]}
    several = {"devices": 2, "strategy": "ddp"}
    assert Run(tmp_path, CPU).trainer_options(several)["strategy"] == "ddp"
    assert Run(tmp_path, CPU, sweep=True).trainer_options(several)["strategy"] == "ddp_spawn"


def test_tasks_of_srun_are_ranks_only_under_ddp(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"})
    processes.join({"devices": 1})
    assert processes.is_primary()
    processes.join({"devices": 2})
    assert not processes.is_primary()


def test_ddp_trains_into_one_folder(start):
    process = start("train", "device=cpu", "trainer=ddp", "fit.epochs=2", "data.samples=50")
    output = process.communicate(timeout=300)[0]
    (folder,) = Path("logs/train").iterdir()
    assert process.returncode == 0 and output.count("Saved in") == 1
    assert tz.load(folder / "model.pt").dt == OmegaConf.load(folder / "config.yaml").data.dt
