"""Which hub a node asks, and with which token, once it has the deploying process's variables."""

import os

import pytest
from huggingface_hub import constants

from support.hub import mock_hub
from triptych.runners.loading import hub

COMMIT = "1" * 40


@pytest.mark.parametrize(
    ("node", "deployer", "asked", "token"),
    [
        ({}, {"HF_ENDPOINT": "mirror", "HF_TOKEN": "sent"}, "mirror", "Bearer sent"),
        ({"HF_TOKEN": "own"}, {"HF_ENDPOINT": "mirror"}, "mirror", None),
        (
            {"HF_ENDPOINT": "mirror", "HF_TOKEN": "own"},
            {"HF_ENDPOINT": "mirror"},
            "mirror",
            "Bearer own",
        ),
        ({"HF_ENDPOINT": "mirror"}, {"HF_TOKEN": "sent"}, "mirror", None),
        ({}, {"HF_TOKEN": "sent"}, "default", "Bearer sent"),
    ],
)
def test_a_token_goes_only_to_its_own_hub(tmp_path, monkeypatch, node, deployer, asked, token):
    def with_urls(variables):
        return {k: sites[value].url if value in sites else value for k, value in variables.items()}

    content = {COMMIT: {"file": "text"}}, {"main": COMMIT}
    with mock_hub(*content) as default, mock_hub(*content) as mirror:
        sites = {"default": default, "mirror": mirror}
        for name, value in {
            "ENDPOINT": default.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": default.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(os, "environ", with_urls(node))
        hub.use_hub(with_urls(deployer))
        assert (hub.download("a/b", ["file"]) / "file").read_text() == "text"
    assert {name: site.tokens for name, site in sites.items() if site.requests} == {asked: {token}}
