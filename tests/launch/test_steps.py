"""`--steps` ends the whole job, before any process can save, and leaves nothing running."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from command import GRADWHY, call, gradwhy, report, start, write
from test_launchers import TWO_RANKS, job

from gradwhy import load

# Reaches the limit as an observer does, without the seconds that importing torch takes.
LIMIT = """\
import os, subprocess, sys, time
from gradwhy.launch import job, options
def limit(ranks=0):
    job.stop_here(options.from_environment(), ranks, "job")
def save(*_):
    open("model.pt", "w").close()
"""
SLEEPER = "import os, time; print(os.getpid(), flush=True); os.close(1); time.sleep(120)"


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script(folder, source):
    (folder / "limit.py").write_text(LIMIT)
    write(folder, source, training=False)


def run(folder, *target, steps=5):
    result = gradwhy(folder, "run", "--steps", str(steps), "--json", "report.json", *(target or ["train.py"]))
    assert not (folder / "model.pt").exists()
    assert result.returncode == 0, result.stderr
    return result


def test_no_helper_is_left_or_gets_to_save(tmp_path):
    """Each saves as soon as its pipe closes, or a signal tells it to leave."""
    helper = """
        from limit import *
        import signal
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
            signal.signal(number, save)
        if sys.argv[1] == "orphan" and os.fork():
            os._exit(0)
        print(os.getpid(), flush=True)
        sys.stdin.read()
        save()
    """
    write(tmp_path, helper, "helper.py", training=False)
    source = """
        from limit import *
        pipes, helpers = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE), []
        for kind, how in [("child", {}), ("child", dict(process_group=0)), ("child", dict(start_new_session=True)),
                          ("orphan", dict(start_new_session=True, env={} if sys.platform == "linux" else None))]:
            helpers.append(subprocess.Popen([sys.executable, "helper.py", kind], **pipes, **how))
            print(int(helpers[-1].stdout.readline()))
        limit()
    """
    script(tmp_path, source)
    pids = run(tmp_path).stdout.split()
    assert len(pids) == 4
    assert not any(map(is_alive, pids))


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
def test_a_pool_ends_with_its_output_and_without_its_shared_memory(tmp_path):
    source = """
        from limit import *
        import multiprocessing
        from multiprocessing.shared_memory import SharedMemory
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                memory = SharedMemory(create=True, size=10)
                print(memory.name)
                try:
                    pool.map(limit, [0] * 4)
                finally:
                    save()
    """
    script(tmp_path, source)
    result = run(tmp_path)
    assert result.stdout.startswith("psm_")
    assert not Path("/dev/shm", result.stdout.strip()).exists()
    assert "leaked" not in result.stderr


def test_a_process_that_only_shares_our_group_or_parent_is_left_alone(tmp_path):
    script(tmp_path, "from limit import *\nlimit()")
    shell = f'"$0" -c "{SLEEPER}" 2>&- & exec "$@"'
    result = call(["sh", "-c", shell, sys.executable, *GRADWHY, "run", "--steps", "1", "train.py"], tmp_path)
    bystander = psutil.Process(int(result.stdout))
    try:
        assert result.returncode == 0
        assert bystander.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_RUNNING)
    finally:
        bystander.kill()


def test_a_script_that_ends_before_the_limit_keeps_its_status_and_its_daemons(tmp_path):
    source = f"""
        from limit import *
        daemon = subprocess.Popen([sys.executable, "-c", {SLEEPER!r}], stdout=-1, stderr=subprocess.DEVNULL)
        print(int(daemon.stdout.readline()))
        sys.exit(7)
    """
    script(tmp_path, source)
    result = gradwhy(tmp_path, "run", "--steps", "5", "train.py")
    assert (result.returncode, is_alive(result.stdout)) == (7, True)
    os.kill(int(result.stdout), signal.SIGKILL)


RANKS = """
    from limit import *
    for rank in range(2):
        if not os.fork():
            time.sleep(rank * {delay})
            print(rank)
            limit(ranks=2)
    os.wait()
    save()
"""


def test_a_slower_rank_is_waited_for(tmp_path):
    script(tmp_path, RANKS.format(delay=0.5))
    assert sorted(run(tmp_path).stdout.split()) == ["0", "1"]


@pytest.mark.slow
def test_a_rank_that_hangs_is_not(tmp_path):
    script(tmp_path, RANKS.format(delay=1000))
    assert run(tmp_path).stdout.split() == ["0"]


def test_nothing_stays_suspended_if_the_supervisor_is_killed(tmp_path):
    script(tmp_path, RANKS.format(delay=1000).replace("print(rank)", "print(os.getpid())"))
    process = start(tmp_path, "run", "--steps", "5", "train.py")
    rank = psutil.Process(int(process.stdout.readline()))
    while rank.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    process.kill()
    process.communicate(timeout=60)  # returns only when all have let go of the pipes
    assert not (tmp_path / "model.pt").exists()


def test_a_job_that_went_into_the_background_ends_itself(tmp_path):
    source = """
        from limit import *
        if not os.fork():
            if not os.fork():
                while os.path.exists(options.from_environment().folder):
                    time.sleep(0.01)
                limit()
            os.wait()
            save()
    """
    script(tmp_path, source)
    run(tmp_path)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_parent_of_a_worker_does_not_save(tmp_path, method):
    source = f"""
        def work(rank):
            while True:
                step()
        if __name__ == "__main__":
            try:
                torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
            finally:
                torch.save(net.state_dict(), "model.pt")
    """
    write(tmp_path, source)
    run(tmp_path, "--save", "run.gradwhy", "train.py")
    document = report(tmp_path)
    assert (document["steps"], document["verdict"], document["run"]["ending"]) == (5, "learning", "stopped")
    assert [parameter["status"] for parameter in document["parameters"]] == ["learning"] * 2
    assert load(tmp_path / "run.gradwhy").report.run.ending == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_every_rank_finishes_the_last_step(tmp_path, launcher):
    spawn = f"torch.multiprocessing.spawn(main, ({(tmp_path / 'store').as_uri()!r},), nprocs=2)"
    launch = f"try: {spawn if launcher == 'spawn' else 'main()'}\n    finally: open('model.pt', 'w')"
    job(tmp_path, launch=launch, after_step="print(os.getpid())")
    source = (tmp_path / "train.py").read_text().replace("optimizer.step()", "time.sleep(rank / 2); optimizer.step()")
    write(tmp_path, source, training=False)
    result = run(tmp_path, "--save", "run/", *(TWO_RANKS if launcher == "torchrun" else ["train.py"]), steps=3)
    assert (report(tmp_path)["verdict"], report(tmp_path)["notes"]) == ("learning", [])
    ranks = [load(tmp_path / "run" / f"rank-{rank}.gradwhy").report for rank in (0, 1)]
    assert [(rank.steps, rank.run.ending) for rank in ranks] == [(3, "stopped")] * 2
    assert len(set(result.stdout.split())) == 2
    assert not any(map(is_alive, result.stdout.split()))
