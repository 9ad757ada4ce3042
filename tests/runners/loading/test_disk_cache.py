import stat

import pytest

from triptych.runners.loading.disk_cache import disk_cached


@pytest.mark.parametrize("exists", [False, True])
def test_other_users_cannot_read_the_cache(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "triptych"
    if exists:
        folder.mkdir(0o755)
    assert [disk_cached("kind", [], lambda n=n: n) for n in (1, 2)] == [1, 1]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
