"""Work that is done once."""

from support.cluster import local_cluster, question, tokens_of
from support.tiny import TILE, picture
from triptych.runners.execution.encoder_runner import EncoderRunner


def stage(response, name):
    return next(stage for stage in response.stages if stage.name == name)


def test_a_second_question_encodes_nothing_and_moves_only_new_kv(cluster):
    first = cluster.generate(question(picture(10), "What is in it?"))
    assert (first.usage.encoded_units, first.usage.media_units) == (7, 7)
    assert stage(first, "transfer").count > 7 * 36
    second = cluster.generate(question(picture(10), "What is red?"))
    assert second.usage.encoded_units == 0
    assert stage(second, "transfer").count == stage(second, "prefill").count < 40


def test_a_picture_behind_a_new_opening_encodes_nothing(cluster):
    cluster.generate(question(picture(11)))
    usage = cluster.generate(question("Another opening", picture(11))).usage
    assert (usage.encoded_units, usage.cached_tokens) == (0, 0)


def test_one_changed_field_encodes_its_tile_and_the_overview(cluster):
    screen = picture(12, 3 * TILE, 2 * TILE)
    before = cluster.generate(question(screen))
    screen.paste("blue", (60, 60, 85, 80))
    after = cluster.generate(question(screen))
    assert after.usage.encoded_units == 2
    assert after.usage.cached_tokens > 4 * 36
    assert tokens_of(after) != tokens_of(before)


def test_concurrent_requests_share_one_encoding(cluster):
    before = cluster.gauge("units_encoded")
    cluster.together([question(f"Opening {n}", picture(13)) for n in range(6)])
    assert cluster.gauge("units_encoded") - before == 7


def test_one_picture_spreads_over_all_encoders(vision_model, monkeypatch):
    monkeypatch.setattr(EncoderRunner, "measure", lambda _: 1.0)  # So that none seems too slow.
    with local_cluster(vision_model, encoders=3) as cluster:
        stages = cluster.generate(question(picture(14, 90, 90))).stages
    assert len([stage for stage in stages if stage.name == "encode"]) == 3


def test_a_file_store_outlives_the_cluster_and_survives_damage(vision_model, tmp_path):
    def ask():
        with local_cluster(vision_model, ec=f"file://{tmp_path}") as cluster:
            response = cluster.generate(question(picture(15)))
        return tokens_of(response), response.usage.encoded_units

    answer, encoded = ask()
    assert (encoded, ask()) == (7, (answer, 0))
    cut, swapped, other = sorted(tmp_path.iterdir())[:3]
    cut.write_bytes(cut.read_bytes()[:500])
    swapped.write_bytes(other.read_bytes())
    assert ask() == (answer, 2)


def test_requests_go_where_their_prefix_is_and_load_spreads(text_model):
    pools = {"lm": {"replicas": 3}}
    openings = [f"Document {n}: " + "xyz" * 100 for n in range(3)]
    with local_cluster(text_model, pools=pools) as cluster:
        first = cluster.together([question(text, max_tokens=900) for text in openings])
        homes = [stage(response, "prefill").replica for response in first]
        assert len(set(homes)) == 3
        for text, home in zip(openings, homes, strict=True):
            assert stage(cluster.generate(question(text + "More?")), "prefill").replica == home
