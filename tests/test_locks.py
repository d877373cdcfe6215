from filelock import FileLock

from lightning_interventions.locks import allocate


def test_it_waits_for_a_whole_request_and_holds_no_part_meanwhile(tmp_path, monkeypatch):
    files = {name: tmp_path / name for name in "abc"}
    other = FileLock(files["b"])
    other.acquire()

    def while_waiting(_):
        with FileLock(files["a"], timeout=0):
            other.release()

    monkeypatch.setattr("time.sleep", while_waiting)
    assert allocate(files, 2, is_free=lambda name: name != "c") == ["a", "b"]
    assert not other.is_locked
    assert allocate(dict(reversed(files.items()))) == ["b"]  # what it holds comes first
