"""Tracing, rewriting and scheduling. A CPU runs the very steps that a GPU would, one after another."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rgbtdet
from rgbtdet.bench.cases import same_detections
from rgbtdet.bench.inputs import random_frames, random_model
from rgbtdet.infer.chains import steps
from rgbtdet.infer.engine import SCORING, Dense, Engine
from rgbtdet.infer.fast import REPAYING, FastEngine, traced
from rgbtdet.infer.program import Program
from rgbtdet.infer.trace import Untraceable
from rgbtdet.model.config import PRESETS
from rgbtdet.model.speed import Speed

from helpers import CPU, small

pytestmark = pytest.mark.filterwarnings("error::rgbtdet.InputNotice")
either_device = pytest.mark.parametrize("for_gpu", [False, True])


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 2)
            nn.init.normal_(norm.bias, std=0.2)
    return model.eval()


def program_of(config, for_gpu, batch=2):
    engine = Engine(with_statistics(random_model(config)), Speed(CPU))
    return engine, traced(engine, random_frames(config, batch, CPU), for_gpu)


def operations(program):
    return Counter(node.target.__name__.split(".")[0] for node in steps(program.graph))


@either_device
@pytest.mark.parametrize(
    "config",
    [
        *(small(name, size=(100, 70)) for name in PRESETS),
        small("coxnet", backbone="test_efficientnet", aam="similarity"),
        small("baseline", backbone="test_convnext"),
    ],
)
def test_rewriting_changes_no_output(config, for_gpu):
    engine, program = program_of(config, for_gpu)
    frames = random_frames(config, 2, CPU)._replace(extent=torch.tensor([[90, 64], [50, 33]]))
    assert Dense(*program(*frames), ()).error(engine.dense(frames)) < 1e-4
    assert not [name for name in operations(program) if "batch_norm" in name or name == "arange"]


@either_device
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed, for_gpu):
    rng = random.Random(seed)
    inputs, size, stride = rng.choice([1, 3, 4, 8, 10]), rng.choice([1, 3, 7]), rng.choice([1, 2])
    geometry = (size, stride, rng.choice([size // 2, size // 2, 0]), rng.choice([1, 1, 2]), rng.choice([1, 1, inputs]))
    first, second, third = (nn.Conv2d(inputs, inputs * factor, *geometry) for factor in (3, 3, 1))
    norm = with_statistics(nn.BatchNorm2d(3 * inputs))

    @torch.no_grad()
    def network(x):
        shared = third(x)
        return (
            (norm(first(x)) + second(x)).relu(),
            shared.relu() * 2,
            shared * 3,
            F.conv2d(x, first.weight, None, *geometry[1:]) + 1,
        )

    traced_on, x = torch.randn(2, 2, inputs, rng.randint(14, 17), rng.randint(14, 17))
    torch.testing.assert_close(Program(network, [traced_on], for_gpu)(x), list(network(x)), atol=1e-4, rtol=1e-4)


def test_a_backbones_activations_and_sums_go_into_its_convolutions():
    _, program = program_of(small("baseline", backbone="resnet18", tower_depth=0), for_gpu=True)
    assert operations(program)["relu"] == 0
    assert sum(node.args[3] is not None for node in steps(program.graph) if "fused_conv" in str(node.target)) == 2 * 8


def test_lanes_and_waits_alone_order_every_chain_after_its_inputs():
    _, program = program_of(small("hybrid"), for_gpu=True)
    known, last_of_lane = [], {}
    for index, chain in enumerate(program.chains):
        before = [*chain.waits, *last_of_lane.get(chain.lane, ())]
        ready = set().union(program.constants, program.inputs, *(known[earlier] for earlier in before))
        assert ready.issuperset(chain.inputs)
        known.append(ready.union(chain.outputs))
        last_of_lane[chain.lane] = [index]
    assert len(last_of_lane) >= 2 * len(small("hybrid").strides)


def test_no_step_makes_the_host_wait():
    _, program = program_of(small("hybrid"), for_gpu=True)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [node for node in steps(program.graph) if waiting & set(getattr(node.target, "tags", ()))]


def test_each_chain_is_one_graph_and_none_compiles_twice(monkeypatch):
    config, graphs, compile = small("qa2fdet"), [], torch.compile
    engine, program = program_of(config, for_gpu=True)
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile(f, backend=lambda g, _: graphs.append(g) or g, **kw))
    program = program.compiled(random_frames(config, 2, CPU))
    for _ in range(2):
        frames = random_frames(config, 2, CPU)
        assert Dense(*program(*frames), ()).error(engine.dense(frames)) < 1e-4
        assert len(graphs) == sum(chain.fusible for chain in program.chains) > 0


@pytest.mark.parametrize(
    "network", [lambda x: [x * x.sum().item()], lambda x: [(y := x + 1) * 2, y[0].relu_(), y], lambda x: [x.add_(1)]]
)
def test_side_effects_and_branches_on_a_frame_are_refused(network):
    with pytest.raises(Untraceable):
        Program(network, [torch.ones(2, 2)])


def test_a_fast_path_that_is_wrong_says_so_and_gives_way(monkeypatch):
    monkeypatch.setattr("rgbtdet.infer.rewrite.channels_last", lambda x: x.flip(1))
    model = random_model(small("coxnet"))
    frames = random_frames(model.config, 1, CPU)
    with pytest.warns(rgbtdet.InputNotice, match="reference path.*differ from"):
        [found] = FastEngine(model, Speed(CPU)).search(frames, SCORING).frames()
    assert torch.equal(found, Engine(model, Speed(CPU)).search(frames, SCORING).frames()[0])


def test_a_captured_search_that_is_wrong_says_so_and_gives_way(monkeypatch):
    model = random_model(small("baseline"))
    frames = random_frames(model.config, 1, CPU)
    expected = FastEngine(model, Speed(CPU)).search(frames, SCORING)

    def search_with(replay):
        monkeypatch.setattr("rgbtdet.infer.fast.Replay", replay)
        engine = FastEngine(model, Speed(CPU))
        engine.captures = True
        assert same_detections(engine.search(frames, SCORING), expected)

    search_with(lambda function, inputs: function)
    with pytest.warns(rgbtdet.InputNotice, match="without a CUDA graph"):
        search_with(lambda function, inputs: lambda *_: function(*inputs))  # It never takes new inputs.


def test_a_callers_modes_change_nothing():
    model = random_model(small("coxnet"))
    frames = random_frames(model.config, 1, CPU)
    with torch.inference_mode(), torch.autocast("cpu"):
        found = FastEngine(model, Speed(CPU)).search(frames, SCORING)
    assert same_detections(found, FastEngine(model, Speed(CPU)).search(frames, SCORING))


def test_only_a_long_job_compiles_and_it_needs_no_compiler(monkeypatch):
    monkeypatch.setitem(REPAYING, "cpu", 3 * 16 / 256)
    model = random_model(small("baseline"))
    frames = random_frames(model.config, 1, CPU)
    counting, told = FastEngine(model, Speed(CPU)), FastEngine(model, Speed(CPU))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        for _ in range(3):
            expected = counting.search(frames, SCORING, job=2)
        for engine, job in ((counting, 1), (told, 3)):
            with pytest.warns(rgbtdet.InputNotice, match="going on without compiling"):
                assert same_detections(engine.search(frames, SCORING, job), expected)
        counting.search(frames, SCORING)
