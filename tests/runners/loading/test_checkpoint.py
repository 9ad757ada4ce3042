from triptych.runners.loading import checkpoint
from triptych.runners.loading.checkpoint import Checkpoint


def test_each_partly_cached_revision_is_completed_once(text_model, tmp_path, monkeypatch):
    """Another program has cached two revisions, whose files are links to the same blobs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for revision in ("first", "second"):
        (tmp_path / revision).mkdir()
        for blob in text_model.iterdir():
            (tmp_path / revision / blob.name).symlink_to(blob)
    asked = []
    monkeypatch.setattr(checkpoint, "_cached_folder", lambda name: tmp_path / name.split("@")[1])
    monkeypatch.setattr(checkpoint, "download", lambda name, _: asked.append(name))
    for name in ["a/b@first", "a/b@second"] * 2:
        Checkpoint.open(name)
    assert asked == ["a/b@first", "a/b@second"]
