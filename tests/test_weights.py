import json
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from rgbtdet import InputError
from rgbtdet.data.batches import Frames
from rgbtdet.model.weights import Weights, load_weights, save_weights

from helpers import ROOT


def pattern(name, shape):
    """Values that depend on nothing but the name, so that a sample file need only list its tensors."""
    phases = np.arange(np.prod(shape, dtype=int)) ** 2 * 0.618 + zlib.crc32(name.encode())
    return torch.tensor(np.sin(phases).reshape(shape), dtype=torch.float32)


def write_sample(sample, path):
    tensors = {}
    for name, shape in sample["tensors"].items():
        x = pattern(name, shape)
        gain = len(shape) == 1 and name.endswith(("weight", "running_var", "scales"))
        tensors[name] = 1 + 0.2 * x if gain else x * (1.5 * (x[0].numel() if x.ndim > 1 else 50) ** -0.5)
        if name.endswith("num_batches_tracked"):
            tensors[name] = torch.tensor(1)
    safetensors.torch.save_file(tensors, path, {"rgbtdet": json.dumps(sample["header"])})


def outputs(model):
    views = (127 + 120 * pattern(view, (1, channels, 64, 96)) for view, channels in [("visible", 3), ("thermal", 1)])
    head = model(Frames(*(x.round().byte() for x in views), torch.tensor([[96, 64]]))).head
    return torch.cat([head.logits, head.boxes], -1)[0, ::9].tolist()


@pytest.mark.parametrize("name", ["v1-hybrid", "v1-hybrid-trust", "v1-qa2fdet"])
def test_released_formats_still_open_and_mean_the_same(name, tmp_path):
    """The samples are never edited: a change that fails here needs a new format version and a migration."""
    sample = json.loads((ROOT / f"tests/formats/{name}.json").read_text())
    write_sample(sample, tmp_path / "old.safetensors")
    np.testing.assert_allclose(outputs(load_weights(tmp_path / "old.safetensors").model), sample["outputs"], atol=0.01)


def test_channels_last_weights_survive_saving(weights, tmp_path):
    model = load_weights(weights).model
    save_weights(tmp_path / "a", Weights(model.to(memory_format=torch.channels_last), 1.5, {"epoch": 3}))
    again = load_weights(tmp_path / "a")
    assert (again.model.config, again.max_scale, again.training) == (model.config, 1.5, {"epoch": 3})
    torch.testing.assert_close(again.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda header, tensors: header.update(format_version=99), "upgrade rgbtdet"),
        (lambda header, tensors: header["config"].update(channels=32), "damaged"),
        (lambda header, tensors: header["config"].update(backbone="hf-hub:a/b"), "has no backbone"),
        (lambda header, tensors: header.pop("config"), "damaged"),
        (lambda header, tensors: tensors.pop("head.scales"), "damaged"),
        (lambda header, tensors: tensors["head.scales"].fill_(torch.nan), "impossible values"),
    ],
)
def test_altered_weights_are_refused(weights, tmp_path, damage, cause):
    with safe_open(weights, "pt") as file:
        header = json.loads(file.metadata()["rgbtdet"])
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(weights).items()}
    damage(header, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "bad", {"rgbtdet": json.dumps(header)})
    with pytest.raises(InputError, match=f"bad .*{cause}"):
        load_weights(tmp_path / "bad")


def test_diverged_weights_replace_no_file(weights, tmp_path):
    model = load_weights(weights).model
    model.head.scales.data[0] = torch.inf
    with pytest.raises(InputError, match="stopped being finite"):
        save_weights(tmp_path / "last", Weights(model, 1.0, {}))
    assert not list(tmp_path.iterdir())


def test_other_files_are_refused(weights, tmp_path):
    (tmp_path / "cut").write_bytes(weights.read_bytes()[:-100])
    torch.save({"weight": torch.zeros(1)}, tmp_path / "pickle")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    for name, cause in [("cut", "cut short"), ("pickle", "not a safetensors"), ("foreign", "not rgbtdet's")]:
        with pytest.raises(InputError, match=cause):
            load_weights(tmp_path / name)
