"""Keys from a mounted Secret."""

import os

from triptych.services.cluster.secret_files import SECRETS_FOLDER, read_secret_files


def test_a_file_replaces_its_variable_unless_it_is_empty_or_missing(tmp_path, monkeypatch):
    names = ("TRIPTYCH_API_KEY", "TRIPTYCH_ADMIN_KEY", "HF_TOKEN")
    for name in names:
        monkeypatch.setenv(name, "old")
    monkeypatch.setenv(SECRETS_FOLDER, str(tmp_path))
    (tmp_path / "TRIPTYCH_API_KEY").write_text("new\n")
    (tmp_path / "TRIPTYCH_ADMIN_KEY").write_text("")
    read_secret_files()
    assert [os.environ[name] for name in names] == ["new", "old", "old"]
