"""Placement on a pretend GPU, reduced-precision matrix products, and memory limits."""

import pytest
import tiny
import torch
from pretend import DEVICE, PretendGpu
from torch.overrides import TorchFunctionMode

import mi_emotions as me
from mi_emotions.models import hardware, loading


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    with PretendGpu():
        yield


def there(family):
    return me.load(tiny.model(family).to(DEVICE), tokenizer=tiny.tokenizer(family))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: x.double(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.cat([x.cpu(), x[:1] * 2]),
    ],
)
def test_the_pretend_gpu_catches_mistakes(gpu, mistake):
    x = torch.ones(3, device=DEVICE)
    assert x.device == DEVICE and x[torch.tensor([0])].cpu().numpy() == 1
    with pytest.raises((RuntimeError, TypeError)):
        mistake(x)


@pytest.mark.parametrize("family", ["gemma", pytest.param("llama", marks=pytest.mark.release)])
def test_every_experiment_puts_its_tensors_in_the_right_place(gpu, family, study):
    model = there(family)
    plane = me.circumplex(model, study)
    results = [
        plane,
        me.features(model, study, plane=plane),
        me.layer_dissociation(model, study),
        me.steering(model, study, plane=plane),
    ]
    assert model.backend is model.packed is not None and {result.record.device for result in results} == {"mps"}
    assert all(check.passed for check in me.check(model)) and len(me.read(model, plane.axes, ["Hi."])) == 1
    model.lens.add_hook("blocks.0.hook_resid_pre", lambda h, hook: h)
    with model.steer(plane.axes.valence, 1):
        assert (
            model.generate(["Hi.", "Go on, then."], 3) and model.patch("Yes.", "No.", lambda x: x[:, 0]).effects.is_cpu
        )


def test_a_device_that_computes_wrongly_fails_the_check_against_the_cpu(gpu, monkeypatch):
    silu = torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: silu(x) * (1 if x.is_cpu else 1.2))
    assert {check.name for check in me.check(there("llama")) if not check.passed} == {"device"}


class TensorFloat32(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.nn.functional.linear, torch.matmul):
            args = [
                (x.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) if i < 2 else x for i, x in enumerate(args)
            ]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_tensorfloat32_passes_the_checks_and_shares_no_activations_with_float32(family, monkeypatch):
    monkeypatch.setattr(hardware, "ONEDNN", False)
    model = me.load(tiny.model(family), tokenizer=tiny.tokenizer(family))
    exact = model.key()
    with TensorFloat32(), torch.no_grad():
        assert model.packed and all(check.passed for check in me.check(model)) and model.key() != exact


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "3000",
                "job/memory.current": "2500",
                "job/memory.stat": "inactive_file 500",
                "job/step/memory.max": "max",
            },
        ),
        (
            "5:cpu:/\n4:memory:/docker/a",
            {
                "memory/memory.limit_in_bytes": "3000",
                "memory/memory.usage_in_bytes": "2000",
                "memory/memory.stat": "rss 9",
            },
        ),
    ],
)
def test_a_containers_memory_limit_counts(listed, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": listed}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    assert (hardware.free_memory(torch.device("cpu")), hardware.total_memory(torch.device("cpu"))) == (1000, 3000)


@pytest.mark.parametrize(("free", "spread"), [(10**9, False), (10**5, True)])
def test_a_model_that_fits_on_one_gpu_is_not_spread(free, spread, folders, monkeypatch):
    asked, real = [], loading.Source.pretrained
    monkeypatch.setattr(loading, "_devices", lambda device: [torch.device("cpu")] * 8)
    monkeypatch.setattr(hardware, "free_memory", lambda device: free)
    monkeypatch.setattr(
        loading.Source,
        "pretrained",
        lambda *args, **given: asked.append(given.get("device_map")) or real(*args, **given),
    )
    me.load(folders / "llama")
    assert ("auto" in asked) == spread
