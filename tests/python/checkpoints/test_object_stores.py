"""Checkpoints at fsspec URLs, on a real S3 server."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import isoshard
import s3
from checks import assert_same_bits, rank, weights_of, wrap
from cluster import Cluster, Died
from isoshard.__main__ import main
from isoshard._checkpoints.storage.bucket import Bucket
from isoshard._checkpoints.storage.locations import locate, read_all
from models import Perceptron
from test_checkpoint_folders import save_stages, seed_in
from test_interrupted_saves import kill

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as settings:
        yield settings


@pytest.fixture(scope="module")
def run(settings):
    """On ranks of its own, since fsspec keeps its connections."""
    cluster = Cluster()
    yield lambda *arguments, **options: cluster.run(*arguments, environment=settings, **options)
    cluster.stop()


@pytest.fixture
def url(settings, tmp_path):
    return f"s3://bucket/{tmp_path.name}"


def objects_in(url):
    store, key = fsspec.url_to_fs(url, use_listings_cache=False)
    return sorted(name.removeprefix(f"{key}/") for name in store.find(key))


def save_seed(url, seed):
    isoshard.save(url, wrap(Perceptron(seed=seed)), extra=seed)


def load_seed(url, seed):
    model = wrap(Perceptron(seed=9))
    assert isoshard.load(url, model) == seed
    assert_same_bits(weights_of(model), weights_of(Perceptron(seed=seed)))


def test_a_save_replaces_stocks_and_then_its_own_and_both_libraries_load_it(run, url, tmp_path):
    dcp.save({"model": Perceptron().state_dict()}, checkpoint_id=url, no_dist=True)
    assert seed_in(url) == 0
    for seed in (1, 2):
        run(save_seed, 2, url=url, seed=seed)
        assert len(objects_in(url)) == 2 + 2
    run(load_seed, 3, url=url, seed=2)
    fsspec.filesystem("s3").invalidate_cache()
    dcp.load(state := {"model": Perceptron().state_dict()}, checkpoint_id=url, no_dist=True)
    assert_same_bits(state["model"], Perceptron(seed=2).state_dict())
    assert seed_in(Path(url)) == 2
    assert main(["export", url, str(tmp_path / "out.safetensors")]) == 0
    assert_same_bits(load_file(tmp_path / "out.safetensors"), state["model"])


def test_a_checkpoint_moves_between_a_bucket_and_a_folder_and_is_still_verified(url, tmp_path):
    store = fsspec.filesystem("s3", use_listings_cache=False)
    save_seed(url, 1)
    for name in objects_in(url):
        store.get_file(f"{url}/{name}", tmp_path / name)
    assert seed_in(tmp_path) == 1
    data = next(name for name in objects_in(url) if name.endswith("distcp"))
    store.pipe_file(f"{url}/{data}", (content := (tmp_path / data).read_bytes()[::-1]))
    (tmp_path / data).write_bytes(content)
    for place in (url, tmp_path):
        with pytest.raises(RuntimeError, match=f"{data} was altered"):
            seed_in(place)
    save_seed(tmp_path, 2)
    assert seed_in(tmp_path) == 2 and len(list(tmp_path.iterdir())) == 3
    for file in tmp_path.iterdir():
        store.put_file(file, f"{url}-copy/{file.name}")
    assert seed_in(f"{url}-copy") == 2


def before_change(number, action):
    """Of the store, by this process. Returns a counter of them."""
    store, changes = type(fsspec.filesystem("s3")), itertools.count()
    call = store._call_s3

    async def watched(self, method, *args, **kwargs):
        assert not method.startswith("copy"), "that is a rename"
        if method.startswith(("put", "delete", "complete")) and next(changes) == number:
            action()
        return await call(self, method, *args, **kwargs)

    store._call_s3 = watched
    return lambda: setattr(store, "_call_s3", call)


def save_until_killed(url, seed, point):
    undo = before_change(point, kill)
    save_seed(url, seed)
    undo()


@pytest.mark.slow
def test_a_save_killed_at_any_change_loses_nothing_and_is_tidied_a_day_later(run, url, monkeypatch):
    save_seed(url, current := 0)
    took_new = set()
    for point in itertools.count():
        (result,) = run(save_until_killed, 0, may_die=True, url=url, seed=point + 1, point=point)
        found = seed_in(url, range(30))
        assert found in (current, point + 1)
        if result is not Died:
            break
        took_new.add(found != current)
        current = found
        if found == point + 1 and point > 5:
            break
    assert took_new == {False, True} and len(objects_in(url)) > 3
    monkeypatch.setattr("isoshard._checkpoints.storage.home.LONGEST_SAVE", 0)
    save_seed(url, 1)
    assert len(objects_in(url)) == 3 and seed_in(url) == 1


def save_and_load_at_once(url):
    place = rank()
    dist.barrier()
    dist.destroy_process_group()
    for _ in range(8):
        isoshard.save(url, Perceptron(seed=place)) if place else None
        seed_in(url)


@pytest.mark.slow
def test_two_jobs_and_a_reader_always_find_a_whole_checkpoint(run, url):
    save_seed(url, 0)
    run(save_and_load_at_once, 3, url=url)
    save_seed(url, 0)
    assert len(objects_in(url)) == 3


def test_a_save_goes_on_if_another_job_replaces_the_index_just_as_it_is_read(url, monkeypatch):
    save_seed(url, 0)
    store, replaced = type(fsspec.filesystem("s3")), []
    call = store._call_s3

    async def replacing(self, method, *args, **kwargs):
        if method == "get_object" and kwargs["Key"].endswith("/.metadata"):
            replaced.append(f"index {len(replaced)}".encode())
            await call(self, "put_object", Bucket=kwargs["Bucket"], Key=kwargs["Key"], Body=replaced[-1])
        return await call(self, method, *args, **kwargs)

    def disturbed_commit(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(store, "_call_s3", replacing)
            return commit(*args, **kwargs)

    # With two manifests, the index tells which is in force.
    (manifest,) = [name for name in objects_in(url) if name.endswith(".json")]
    fsspec.filesystem("s3").copy(f"{url}/{manifest}", f"{url}/isoshard-manifest.0123456789ab.json")
    commit = Bucket.commit
    monkeypatch.setattr(Bucket, "commit", disturbed_commit)
    save_seed(url, 1)
    assert replaced and seed_in(url) == 1


def test_pipeline_stages_make_one_checkpoint(run, url):
    run(save_stages, 2, folder=url, wraps=True)
    assert seed_in(url) == 2


def save_steps(url):
    checkpoints = isoshard.Checkpoints(url, keep=2, signals=())
    for step in range(4):
        checkpoints.save(step, wrap(Perceptron(seed=step)), extra=step)
    checkpoints.wait()


def test_the_last_steps_are_kept_and_the_latest_is_found(run, url):
    assert isoshard.Checkpoints(url, signals=()).load_latest(Perceptron()) is None
    run(save_steps, 2, url=url)
    assert {name.partition("/")[0] for name in objects_in(url)} == {"step-00000002", "step-00000003"}
    model = Perceptron()
    assert isoshard.Checkpoints(url, signals=()).load_latest(model) == 3
    assert_same_bits(weights_of(model), weights_of(Perceptron(seed=3)))


def test_a_run_removes_only_its_own_objects_and_never_starts_again_by_accident(url):
    store, model = fsspec.filesystem("s3", use_listings_cache=False), Perceptron()
    isoshard.Checkpoints(url, signals=()).save(1, model, background=False)
    for name in ("step-00000002/samples.txt", "step-00000009/model.safetensors"):
        store.pipe_file(f"{url}/{name}", b"mine")
    before, checkpoints = set(objects_in(url)), isoshard.Checkpoints(url, keep=1, signals=())
    for step in (2, 3):
        checkpoints.save(step, model, background=False)
    assert {name for name in objects_in(url) if "00003/" not in name} == before

    store.rm_file(f"{url}/step-00000003/.metadata")
    for place, words in [
        (url, "step 3 .* is damaged"),
        (f"{url}/step-00000003", "is a checkpoint"),
        (f"{url}/step-00000002/samples.txt", "is a file"),
        ("s3://misspelt/run", "bucket of .* was not found"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            isoshard.Checkpoints(place, signals=()).load_latest(model)


def test_credentials_that_reach_only_the_runs_folder_can_start_a_run(url, monkeypatch):
    store = type(fsspec.filesystem("s3"))
    call = store._call_s3

    async def limited(self, method, *args, **kwargs):
        if not (kwargs.get("Prefix") or kwargs.get("Key")):
            raise PermissionError("Access Denied")
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(store, "_call_s3", limited)
    assert isoshard.Checkpoints(url, signals=()).load_latest(Perceptron()) is None


def save_step_until_killed(url, step, point):
    checkpoints, model = isoshard.Checkpoints(url, keep=1, signals=()), Perceptron()
    checkpoints.load_latest(model)
    undo = before_change(point, kill)
    checkpoints.save(step, model, extra=step, background=False)
    undo()


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_change_resumes_and_tidies_up(run, url, monkeypatch):
    for point in itertools.count():
        if run(save_step_until_killed, 0, may_die=True, url=url, step=point, point=point) != [Died]:
            break
    monkeypatch.setattr("isoshard._checkpoints.storage.home.LONGEST_SAVE", 0)
    save_step_until_killed(url, point + 1, None)
    assert point > 5 and {name.partition("/")[0] for name in objects_in(url)} == {f"step-{point + 1:08}"}


def test_receipts_are_asked_for_all_at_once(url, monkeypatch):
    store, names = fsspec.filesystem("s3"), [f"receipt-{n}" for n in range(1, 9)]
    store.pipe({f"{url}/{name}": name.encode() for name in names})
    call, events = type(store)._call_s3, []

    async def watched(self, method, *args, **kwargs):
        events.append("asks")
        answer = await call(self, method, *args, **kwargs)
        events.append("hears")
        return answer

    monkeypatch.setattr(type(store), "_call_s3", watched)
    assert list(read_all(locate(url), names)) == [name.encode() for name in names]
    assert events == ["asks"] * 8 + ["hears"] * 8


def test_a_store_that_overwrites_in_place_is_not_asked_to_replace_a_checkpoint(tmp_path, monkeypatch):
    isoshard.save(url := f"memory://{tmp_path.name}", Perceptron(seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(type(fsspec.filesystem("memory")), "protocol", ("memory", "sftp"))
        with pytest.raises(RuntimeError, match="overwrites a file in place"):
            isoshard.save(url, Perceptron(seed=2))
    assert seed_in(url) == 1


@pytest.mark.slow
def test_a_save_that_is_under_way_when_the_script_ends_is_finished(url):
    script = f"import isoshard, torch\nisoshard.Checkpoints({url!r}).save(5, torch.nn.Linear(2000, 2000), extra=5)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert isoshard.load(f"{url}/step-00000005", torch.nn.Linear(2000, 2000)) == 5


def test_a_file_url_is_a_folder_and_no_other_url_becomes_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url, cause in [("simplecache::memory://run", "chain of URLs"), ("nowhere://bucket/run", "cannot open")]:
        with pytest.raises(RuntimeError, match=cause):
            isoshard.save(url, Perceptron())
    isoshard.save(memory := f"memory://{tmp_path.name}", Perceptron(seed=2))
    assert seed_in(memory) == 2 and not os.listdir()
    isoshard.save((tmp_path / "run").as_uri(), Perceptron(seed=1))
    assert seed_in("run") == 1


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_simulated_cache_of_not_found_is_waited_out_but_not_for_ever(tmp_path, is_lasting):
    def stale(call):
        def look(path, *args, **kwargs):
            is_hidden = is_lasting or time.monotonic() < first_seen.setdefault(str(path), time.monotonic()) + 0.1
            if (
                rank()
                and is_hidden
                and str(path).startswith(str(tmp_path))
                and "w" not in "".join(args[:1]) + kwargs.get("mode", "")
            ):
                raise FileNotFoundError(path)
            return call(path, *args, **kwargs)

        return look

    os.environ["ISOSHARD_TIMEOUT"], first_seen = "4", {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", stale(Path.open))
        if is_lasting:
            with pytest.raises(RuntimeError, match="not the folder that rank 0 sees"):
                save_seed(tmp_path, 1)
        else:
            save_seed(tmp_path, 1)
            load_seed(tmp_path, 1)
            assert any(name.endswith(".metadata") for name in first_seen)
