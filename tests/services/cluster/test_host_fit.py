"""What `auto` makes of a host's GPUs. Only the driver and torch's build are stand-ins."""

import itertools
import json
import subprocess
import sys

import huggingface_hub.constants
import pytest
from typer.testing import CliRunner

from support.hub import mock_hub
from support.nvidia_driver import driver_library, host, write_python  # noqa: F401
from triptych.runners.backends.cuda.device import open_gpu
from triptych.runners.interface.errors import SetupError
from triptych.services.cli import serve
from triptych.services.cli.main import app
from triptych.services.cluster.gpu_layout import GIB, PoolFlags, gpu_shares
from triptych.services.cluster.host_fit import fit_to_host
from triptych.services.cluster.preflight import complete_config
from triptych.services.config.spelling import spell
from triptych.services.config.topology import Device, Pool, PoolId, Role, Topology
from triptych.services.config.validation import parse_config

# ruff: noqa: F811  The fixtures are imported.

SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}  # As Llama 3's.


def shape(config):
    """For each worker pool: its replicas, and the GPUs of each."""
    assert parse_config(spell(config)) == config
    return {
        str(id_) + "+encoder" * pool.with_encoder: (
            pool.minimum,
            pool.resources.get("GPU", pool.tensor_parallel) if pool.device is Device.GPU else "cpu",
        )
        for id_, pool in config.pools.items()
        if pool.role.runs_model
    }


def served(model, device=Device.AUTO, flags=None, no_ray=False, ray_address=None, **fields):
    config = parse_config({"model": str(model)} | fields)
    return serve.completed(config, device, flags or PoolFlags(), no_ray, ray_address)


@pytest.fixture
def publish(vision_model, monkeypatch, tmp_path):
    """Puts a/b on a hub, with a large decoder's config, and weights that are not to be read."""
    with mock_hub({}, {"main": "1" * 40}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

        def put(size):
            files = {path.name: path.read_bytes() for path in vision_model.iterdir()}
            config = json.loads(files["config.json"])
            config["text_config"] |= dict(zip(SIZE_KEYS, SIZES[size], strict=True))
            config["text_config"] |= {"num_key_value_heads": 8, "head_dim": 128}
            config["text_config"] |= {"vocab_size": 128_256, "max_position_embeddings": 131_072}
            hub.commits["1" * 40] = files | {"config.json": json.dumps(config)}
            return hub

        yield put


@pytest.mark.parametrize(
    ("size", "gpus", "gib", "flags", "expected"),
    [
        ("8B", 1, 22, {}, {"lm+encoder": (1, 1)}),
        ("8B", 2, 22, {}, {"lm+encoder": (1, 2)}),
        ("8B", 2, 79, {}, {"encoder": (1, 1), "lm": (1, 1)}),
        ("8B", 8, 79, {}, {"encoder": (2, 1), "lm": (6, 1)}),
        ("8B", 8, 79, {"encoders": 1}, {"encoder": (1, 1), "lm": (7, 1)}),
        ("8B", 8, 79, {"tensor_parallel": 8}, {"lm+encoder": (1, 8)}),
        ("8B", 8, 79, {"replicas": 8}, {"lm+encoder": (8, 1)}),
        ("8B", 8, 79, {"replicas": 3, "tensor_parallel": 2}, {"encoder": (2, 1), "lm": (3, 2)}),
        ("8B", 1, 79, {"topology": Topology.E_PD}, {"encoder": (1, 0.2), "lm": (1, 0.8)}),
        ("8B", 2, 79, {"encoders": 4}, {"encoder": (4, 0.25), "lm": (1, 1)}),
        (
            "8B",
            4,
            79,
            {"topology": Topology.E_P_D},
            {"encoder": (1, 1), "prefill": (1, 1), "decode": (2, 1)},
        ),
        ("70B", 2, 79, {}, {"lm+encoder": (1, 2)}),
        ("70B", 5, 79, {}, {"encoder": (1, 1), "lm": (1, 4)}),
        ("70B", 8, 79, {}, {"lm+encoder": (2, 4)}),
    ],
)
def test_a_model_fills_the_hosts_gpus(host, publish, size, gpus, gib, flags, expected):
    host(gpus, gib)
    publish(size)
    fitted = fit_to_host(parse_config({"model": "a/b"}), Device.AUTO, PoolFlags(**flags), print)
    complete = complete_config(fitted, download=False)
    assert shape(complete) == expected
    assert complete.models[0].precision == "bfloat16"


@pytest.mark.parametrize(
    ("size", "gib", "options", "cause"),
    [
        ("70B", 79, {}, r"lm pool does not fit this host's 1 x G1: it needs 13\d\.\d GiB"),
        ("70B", 79, {"pools": {"lm": {"device": "gpu", "with_encoder": True}}}, "does not fit"),
        ("8B", 22, {"precision": "float32"}, "has 22.0 GiB free"),
        ("8B", 80, {"gpu_memory_utilization": 0.1}, "has 8.0 GiB free within gpu_memory_util"),
        ("8B", 22, {"flags": PoolFlags(Topology.E_P_D)}, "of which it gets 40%"),
        ("8B", 79, {"flags": PoolFlags(tensor_parallel=2)}, "need 2 GPUs, and there are 1"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_download(host, publish, size, gib, options, cause):
    host(1, gib)
    hub = publish(size)
    with pytest.raises(SetupError, match=cause):
        served("a/b", **options)
    assert "config.json" in hub.sent and "model.safetensors" not in hub.sent


def test_a_checkpoint_that_is_smaller_than_its_count_is_not_refused(host, publish):
    host(1, 79)
    index = {"metadata": {"total_size": 40 * GIB}}
    publish("70B").commits["1" * 40]["model.safetensors.index.json"] = json.dumps(index)
    fitted = fit_to_host(parse_config({"model": "a/b"}), Device.AUTO, PoolFlags(), print)
    assert shape(fitted) == {"lm+encoder": (1, 1)}


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        ({"cuda": None}, "was built without CUDA"),
        ({"version": 12080}, "driver is too old: it runs CUDA 12.8"),
        ({"headers": False}, "needs Python's headers, and there is no /none/Python.h"),
        ({"capability": 75}, "has compute capability 7.5, and 8.0 is needed"),
        ({"init": 803}, "fails in cuInit: driver mismatch"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named(host, text_model, capsys, faulty, cause):
    host(**faulty)
    assert shape(served(text_model)) == {"lm": (1, "cpu")}
    assert cause in capsys.readouterr().err
    with pytest.raises(SetupError, match=cause):
        served(text_model, Device.GPU)
    assert cause in CliRunner().invoke(app, "doctor").stdout
    if "capability" not in faulty:  # torch itself tells a replica that.
        with pytest.raises(SetupError, match=cause):
            open_gpu()


def test_a_number_of_replicas_holds_on_a_cpu_too(text_model):
    assert shape(served(text_model, Device.CPU, PoolFlags(replicas=3))) == {"lm": (3, "cpu")}


def test_a_driver_runs_a_later_minor_version(host, text_model):
    host(version=12020, cuda="12.9")
    assert shape(served(text_model)) == {"lm": (1, 1)}


def test_hidden_gpus_are_no_gpus(host, text_model, capsys):
    host(init=100)
    assert shape(served(text_model)) == {"lm": (1, "cpu")}
    assert not capsys.readouterr().err
    with pytest.raises(SetupError, match="shows no GPU"):
        served(text_model, Device.GPU)


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        ({"device": Device.CPU}, {"encoder": (1, "cpu"), "lm": (1, "cpu")}, ""),
        ({"precision": "int8"}, {"encoder": (1, "cpu"), "lm": (1, "cpu")}, "compute in int8"),
        ({"no_ray": True}, {"lm+encoder": (1, 1)}, "Using 2 x G1"),
        ({"ray_address": "auto"}, {"encoder": (1, "cpu"), "lm": (1, "cpu")}, "no pool uses a GPU"),
        (
            {"ray_address": "auto", "device": Device.GPU, "flags": PoolFlags(encoders=2)},
            {"encoder": (2, 0.5), "lm": (1, 1)},
            "",
        ),
        (
            {"pools": {"encoder": {}, "lm": {"replicas": 2}}},
            {"encoder": (1, 0.2), "lm": (2, 0.8)},
            "2 lm (0.8 GPU each)",
        ),
        (
            {"pools": {"encoder": {}, "lm": {"device": "cuda"}}},
            {"encoder": (1, "cpu"), "lm": (1, 1)},
            "1 lm (1 GPU each)",
        ),
        (
            {"pools": {"encoder": {"resources": {"CPU": 1}}, "lm": {}}},
            {"encoder": (1, "cpu"), "lm": (1, "cpu")},
            "no pool has `device: gpu`",
        ),
    ],
)
def test_auto_yields_to_what_the_user_chose(host, vision_model, capsys, options, expected, said):
    host(2)
    assert shape(served(vision_model, **options)) == expected
    assert said in capsys.readouterr().err


def test_a_deploy_does_not_look_at_its_own_host(host, vision_model):
    host(2)
    pools = {"encoder": {"resources": {"GPU": 0.5}}, "lm": {}}
    config = complete_config(parse_config({"model": str(vision_model), "pools": pools}))
    assert shape(config) == {"encoder": (1, 0.5), "lm": (1, "cpu")}


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (1, {"lm+encoder": (1, 0.5), "b.lm": (1, 0.4999)}),
        (4, {"encoder": (1, 1), "lm": (1, 1), "b.lm": (2, 1)}),
    ],
)
def test_several_models_divide_the_gpus(host, vision_model, text_model, gpus, expected):
    host(gpus)
    assert shape(served(vision_model, models={"b": str(text_model)})) == expected


@pytest.mark.parametrize(("capability", "precision"), [(90, "bfloat16"), (75, "float16")])
def test_vllm_takes_the_gpus_that_our_torch_cannot_use(
    host, vision_model, tmp_path, capsys, capability, precision
):
    host(2, cuda=None, capability=capability)
    vllm = {"engine": "vllm", "engine_python": write_python(tmp_path / "vllm", "13.0")}
    config = served(vision_model, **vllm)
    assert shape(config) == {"encoder": (1, "cpu"), "lm": (2, 1)}
    assert config.models[0].precision == precision
    assert "the encoder role uses the CPU" in capsys.readouterr().err
    with pytest.raises(SetupError, match="or use --topology e-pd"):
        served(vision_model, flags=PoolFlags(Topology.EPD), **vllm)


@pytest.mark.parametrize(
    ("engine_args", "expected"), [({}, (1, 4)), ({"quantization": "fp8"}, (4, 1))]
)
def test_an_architecture_that_only_vllm_has_is_sized_by_its_index(
    host, publish, engine_args, expected
):
    host(4)
    files = publish("70B").commits["1" * 40]
    own = {"model_type": "new", "layer_types": ["linear_attention"]}
    files["config.json"] = json.dumps(json.loads(files["config.json"])["text_config"] | own)
    files["model.safetensors.index.json"] = json.dumps({"metadata": {"total_size": 200 * GIB}})
    config = parse_config({"model": "a/b", "engine": "vllm", "engine_args": engine_args})
    assert shape(fit_to_host(config, Device.AUTO, PoolFlags(), print)) == {"lm": expected}


def test_a_cpu_build_of_vllm_stays_on_the_cpu(host, text_model, tmp_path, monkeypatch, capsys):
    host()
    monkeypatch.setenv("TRIPTYCH_ENGINE_PYTHON", write_python(tmp_path / "vllm", None))
    assert shape(served(text_model, engine="vllm")) == {"lm": (1, "cpu")}
    assert "vllm/python was built without CUDA" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "device"),
    [("lm", "gpu"), ("lm --device cuda", "gpu"), ("gateway --peer 127.0.0.1:9", "cpu")],
)
def test_services_that_run_apart_agree_on_the_precision(
    host, text_model, monkeypatch, command, device
):
    def stop_before_the_device(launcher):
        launched.append(launcher)
        raise SystemExit

    launched = []
    host()
    monkeypatch.setattr(serve, "running", stop_before_the_device)
    CliRunner().invoke(app, f"run {command} {text_model}", catch_exceptions=False)
    [replica] = launched[0].replicas
    assert replica.pool.device == device
    assert launched[0].directory.models[""].settings.precision == "bfloat16"


@pytest.mark.parametrize(("lms", "encoders", "gpus"), [(2, 3, 2), (3, 2, 2), (1, 5, 3), (3, 2, 1)])
def test_shares_fit_in_any_order_of_starting(lms, encoders, gpus):
    sizes = {Role.LM: lms, Role.ENCODER: encoders}
    pools = {PoolId("", role): Pool(role=role, replicas=size) for role, size in sizes.items()}
    shares = gpu_shares(pools, dict.fromkeys(pools, 9 * GIB), gpus, 80 * GIB)
    demands = [round(10_000 * shares.get(id_, 1)) for id_ in pools for _ in range(sizes[id_.name])]
    for order in set(itertools.permutations(demands)):
        free = [10_000] * gpus
        for demand in order:  # Ray takes the best fit.
            assert max(free) >= demand, order
            free[free.index(min(room for room in free if room >= demand))] -= demand


def test_a_host_without_gpus_imports_no_torch_to_find_that():
    code = """
import sys
from triptych.runners.backends.cuda import driver
from triptych.services.cluster import host_fit
from triptych.services.config.validation import parse_config
driver.LIBRARY = "libnone.so"
config = parse_config({"model": "a/b"})
assert host_fit.fit_to_host(config, host_fit.Device.AUTO, host_fit.PoolFlags(), print) is config
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
