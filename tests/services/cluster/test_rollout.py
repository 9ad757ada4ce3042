"""The planner, against replicas that start, drain and switch at random moments."""

import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from triptych.services.cluster.rollout import OTHER_RELEASE, ReplicaView, RolloutStep, next_step
from triptych.services.config.topology import Pool, Role

POOLS = {name: Pool(role=name) for name in ("gateway", "store", "encoder", "lm")}
WORKERS = ("encoder", "lm")


class World:
    def __init__(self, sizes, in_place, random):
        self.sizes, self.in_place, self.random = sizes, in_place, random
        self.members, self.revisions, self.names = {}, {}, map(str, itertools.count())
        self.running = {}  # By gateway: the earlier models that still have requests there.
        self.started = []

    def revision(self, pool, model, code):
        return (code, model) if pool in WORKERS else code

    def models_in_use(self):
        gateways = [m for m in self.members.values() if m.role is Role.GATEWAY]
        return {model for g in gateways for model in (g.model, *self.running.get(g.name, ()))}

    def tick(self, model, code, broken=False):
        seen = [
            replace(
                m,
                current=self.revisions[m.name] == self.revision(m.pool, model, code),
                old_requests=bool(self.running.get(m.name)),
            )
            for m in self.members.values()
        ]
        earlier = dict.fromkeys(self.models_in_use() - {model}, "encoder")
        step = next_step(seen, POOLS, self.sizes, model, self.in_place, earlier)
        for old in step.revive:
            name = next(self.names)
            self.members[name] = ReplicaView(name, "encoder", Role.ENCODER, False, old, False)
            self.revisions[name] = None
            self.started.append("old encoder")
        for name in step.retire:
            self.members[name] = replace(self.members[name], retiring=True, ready=False)
        for pool in step.start:
            name = next(self.names)
            self.members[name] = ReplicaView(name, pool, Role(pool), True, model, False)
            self.revisions[name] = self.revision(pool, model, code)
            self.started.append(pool)
        for m in [m for m in self.members.values() if self.random.random() < 0.4]:
            if m.retiring:
                del self.members[m.name]
            elif not m.ready:
                self.members[m.name] = replace(m, ready=not (broken and m.model == model))
            elif m.role is Role.GATEWAY and step.switch and m.model != model:
                self.running.setdefault(m.name, set()).add(m.model)
                self.members[m.name] = replace(m, model=model)
            else:
                self.running.pop(m.name, None)

    def settle(self, model, code, check=lambda: None):
        for _ in range(2000):
            self.tick(model, code)
            check()
            members = self.members.values()
            if len(members) == sum(self.sizes.values()) and all(
                m.ready
                and self.revisions[m.name] == self.revision(m.pool, model, code)
                and (m.model == model or m.role is Role.STORE)
                for m in members
            ):
                self.running.clear()
                return
        raise AssertionError(self.members)

    def check(self):
        members = self.members.values()
        gateways = [m for m in members if m.role is Role.GATEWAY]
        assert any(gateway.ready for gateway in gateways)
        assert any(m.ready for m in members if m.role is Role.STORE)
        for pool in WORKERS:
            here = [m for m in members if m.pool == pool]
            if self.in_place:
                assert len(here) <= self.sizes[pool]
            if not self.in_place or self.sizes[pool] > 1:
                assert self.models_in_use() <= {m.model for m in here if m.ready}


def worlds():
    sizes = st.fixed_dictionaries({name: st.integers(1, 5) for name in POOLS})
    return st.builds(World, sizes, st.booleans(), st.randoms(use_true_random=True))


@given(worlds(), st.sampled_from([("new", 1), ("old", 2), ("new", 2)]))
def test_an_upgrade_and_its_rollback_always_leave_a_way_to_serve(world, upgrade):
    world.settle("old", 1)
    world.started.clear()
    world.settle(*upgrade, world.check)
    if upgrade[1] == 1:
        assert sorted(world.started) == [p for p in WORKERS for _ in range(world.sizes[p])]
    world.settle("old", 1, world.check)


@given(worlds(), st.integers(0, 3), st.integers(0, 3))
def test_old_requests_have_an_encoder_though_its_pool_was_at_zero(world, grown, ticks):
    def check():
        encoders = [m for m in world.members.values() if m.pool == "encoder"]
        if "old" in world.models_in_use():
            assert any(m.model == "old" and not m.retiring for m in encoders)
        assert not world.in_place or len(encoders) <= max(1, world.sizes["encoder"])

    world.sizes["encoder"] = 0
    world.settle("old", 1)
    for _ in range(ticks):
        world.tick("new", 1)
        check()
    world.sizes["encoder"] = grown  # Pictures have come.
    world.settle("new", 1, check)
    assert world.started.count("old encoder") == 1


@given(worlds())
def test_a_model_that_never_loads_takes_no_requests(world):
    world.sizes["lm"] += 1
    world.settle("old", 1)
    for _ in range(50):
        world.tick("new", 1, broken=True)
        world.check()
    assert {m.model for m in world.members.values() if m.role is Role.GATEWAY} == {"old"}
    world.settle("old", 1, world.check)


def test_another_releases_gateway_moves_after_the_store_and_its_store_drains_last():
    def step(*replicas):
        pools = {name: POOLS[name] for name in ("gateway", "store")}
        return next_step(replicas, pools, dict.fromkeys(pools, 1))

    def view(pool, is_ours):
        model = "" if is_ours else OTHER_RELEASE
        return ReplicaView(f"{model} {pool}", pool, Role(pool), is_ours, model, ready=True)

    old_gateway, old_store = (view(pool, is_ours=False) for pool in ("gateway", "store"))
    gateway, store = (view(pool, is_ours=True) for pool in ("gateway", "store"))
    assert step(old_gateway, old_store) == RolloutStep(switch=False, start=["store"])
    assert step(old_gateway, old_store, store) == RolloutStep(switch=True, start=["gateway"])
    assert step(old_gateway, old_store, store, gateway).retire == [old_gateway.name]
    assert step(replace(old_gateway, retiring=True), old_store, store, gateway).retire == []
    assert step(old_store, store, gateway).retire == [old_store.name]
