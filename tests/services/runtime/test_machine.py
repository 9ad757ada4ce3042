import pytest

from triptych.services.runtime import machine

LAYOUTS = {
    "version 2": (
        "0::/pod/box\n",
        {
            "pod/box/cpu.max": "max 100000",
            "pod/cpu.max": "250000 100000",
            "pod/memory.max": "1000",
            "pod/memory.stat": "anon 300\nfile 600\n",
        },
    ),
    "version 1": (
        "2:cpu,cpuacct:/outside\n1:memory:/outside\n",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "300000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.stat": "total_rss 300\n",
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_limits_follow_the_cgroup_and_affinity(tmp_path, monkeypatch, layout):
    membership, files = LAYOUTS[layout]
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.usable_cores(), machine.available_memory()) == (3, 700)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2))
    assert machine.usable_cores() == 2
