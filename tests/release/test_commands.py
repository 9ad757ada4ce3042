"""The released commands and flags, and the files that they read and write."""

import contextlib
import json
from enum import Enum

import typer

from triptych import __version__
from triptych.services.cli.main import app

from .checkpoint import picture
from .facts import DATA, accepted, assert_kept, pinned, shape, written
from .processes import API_KEY, MODEL, triptych

ROOT = typer.main.get_command(app)


def commands(command=ROOT, path="triptych"):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def parameters():
    """Each (command, spelling, parameter). An argument is spelt by its place."""
    for path, command in commands():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for place, argument in enumerate(arguments, 1):
            yield path, f"<{place}>", argument
        for option in (p for p in command.params if p not in arguments):
            yield from ((path, name, option) for name in (*option.opts, *option.secondary_opts))


def parsed(parameter, text):
    """What the parameter makes of a word on the command line."""
    context = typer.Context(ROOT)
    if parameter.multiple:
        return plain(parameter.process_value(context, [text])[0])
    return plain(parameter.process_value(context, text))


def plain(value):
    return value.value if isinstance(value, Enum) else value


def kind_of(parameter):
    """By what it makes of a number. Bounds and choices are pinned apart, since they may widen."""
    if getattr(parameter, "is_flag", False):
        return "switch"
    for number in ("1", "2"):
        with contextlib.suppress(typer.BadParameter):
            kind = {int: "integer", float: "number"}.get(type(parsed(parameter, number)), "text")
            return f"repeated {kind}" if parameter.multiple else kind
    return "choice"


def command_facts():
    yield from (path for path, _ in commands())
    for path, name, parameter in parameters():
        subject = f"{path} {name}: {kind_of(parameter)}"
        default = parameter.default
        yield subject
        if name == "--only":  # A new workload joins the default.
            yield from (f"{subject}, default includes {part}" for part in default.split(","))
        elif not parameter.required:
            yield f"{subject}, default {written(plain(default))}"


def test_the_version_is_printed():
    assert triptych("--version") == f"triptych {__version__}\n"


def test_every_command_flag_and_default_is_kept():
    assert_kept("commands.txt", command_facts())


def test_no_released_command_needs_anything_more():
    released = pinned("commands.txt")
    needed = [
        f"{c} {name}: {kind_of(p)}" for c, name, p in parameters() if p.required and c in released
    ]
    assert [fact for fact in needed if fact not in released] == []


def test_every_choice_and_bound_is_still_accepted():
    known = {f"{path} {name}": parameter for path, name, parameter in parameters()}
    for subject, value in accepted("command-values.txt"):
        assert parsed(known[subject], str(value)) == value, subject


def test_the_flags_of_serve_shape_the_cluster(apart):
    info, status = apart.client.model_info(), apart.status()
    assert (info.name, info.precision, info.context_length) == (MODEL, "float32", 1024)
    sizes = {pool.name: pool.target for pool in status.pools}
    assert sizes == {"gateway": 1, "store": 1, "encoder": 2, "prefill": 1, "decode": 1}
    [decode] = [replica.gauges for replica in status.replicas if replica.role == "decode"]
    assert (decode["threads"], decode["kv_blocks"]) == (1, 512)


def test_serve_defaults_to_an_encoder_and_an_lm_under_the_models_own_name(upgraded, model):
    status = upgraded.status()
    assert {pool.name: pool.target for pool in status.pools} == {
        "gateway": 1,
        "encoder": 1,
        "lm": 1,
    }
    assert (status.model, upgraded.client.model_info().context_length) == (str(model), 2048)


def test_ask_prints_the_greedy_answer(apart, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(picture())
    printed = triptych("ask", "What?", "-i", file, "--max-tokens", 8, "--address", apart.address)
    [choice] = apart.client.generate([file, "What?"], max_tokens=8, temperature=0).choices
    assert [*filter(str.isalnum, printed)] == [*filter(str.isalnum, choice.text)] != []


def test_adapter_loads_lists_and_unloads(apart, adapter):
    address = ("--address", apart.address)
    triptych("adapter", "load", "by-command", adapter, *address)
    assert "by-command" in triptych("adapter", "list", *address).splitlines()
    triptych("adapter", "unload", "by-command", *address)
    assert "by-command" not in triptych("adapter", "list", *address)


def test_batch_reads_and_writes_openais_format(apart, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    body = {"prompt": "Once", "max_tokens": 2, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    requests.write_text(json.dumps(line))
    triptych("batch", requests, results, "--address", apart.address)
    result = json.loads(results.read_text())
    assert (result["custom_id"], result["error"]) == ("a", None)
    assert result["response"]["status_code"] == 200
    assert result["response"]["body"]["usage"]["completion_tokens"] == 2


def test_bench_compares_with_a_released_report_and_writes_its_keys(apart, tmp_path):
    old, new = DATA / "bench-report.json", tmp_path / "report.json"
    server = ("--url", apart.url, "--api-key", API_KEY)
    load = ("--only", "open", "--rate", 100, "--requests", 2, "--answer-tokens", 4)
    table = triptych("bench", *server, *load, "--compare", old, "--json", new)
    report = json.loads(old.read_text())
    [throughput] = [row for row in table.splitlines() if "throughput" in row]
    assert report["label"] in table
    assert abs(float(throughput.split()[-1]) / report["figures"]["open_output_tok_s"] - 1) < 0.01
    report["figures"] = {k: v for k, v in report["figures"].items() if k.startswith("open_")}
    assert set(shape(report)) <= set(shape(json.loads(new.read_text())))
