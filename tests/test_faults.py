"""Whatever happens to gradwhy or around it, training keeps its bits, and the report says no more than it knows."""

import atexit
import inspect
import os
import pickle
import random
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
from operator import attrgetter
from types import FunctionType

import injection
import pytest
import torch
from command import ENVIRONMENT, GRADWHY, call, report, write
from harness import check_healthy, in_fork, run_file, run_source

import gradwhy

slow = pytest.mark.slow
PATIENCE_S = 120
OUR_FOLDER = os.path.dirname(gradwhy.__file__)
RUN = ["run", "--json", "report.json"]
SAVE = ["--save", "run.gradwhy", "--keep", "bias"]
BITS = "print('bits', [p.tolist() for p in net.parameters()], torch.rand(1).item(), flush=True)\n"
SIGN_LINE = 7  # of the fault in `command.TRAINING`

# Trains for as many steps as each line of its input says.
ON_DEMAND = f"""
import os, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    for _ in range(int(line)):
        step()
    print("done", flush=True)
{BITS}"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def steps_in(path):
    try:
        return gradwhy.load(path).report.steps
    except ValueError:  # not there yet
        return 0


def bits_after(steps, folder):
    write(folder, f"for _ in range({steps}): step()\n{BITS}", name="bare.py")
    return run_file(folder / "bare.py", watched=False).stdout


def faults_in(document):
    return [(finding["code"], finding["site"]["line"]) for finding in document["findings"]]


class Job:
    """One `gradwhy run`, in a process group and with a temporary folder of its own."""

    def __init__(self, folder, temporary, arguments, file_limit=None, as_user=False):
        def prepare():
            os.umask(0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell ignores it in a background job
            if file_limit is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, resource.RLIM_INFINITY))

        # Root stays root, to be able to read its own Python, but permissions now bind it too.
        prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if as_user and not os.geteuid() else []
        self.temporary = temporary
        self.process = subprocess.Popen(
            [*prefix, *GRADWHY, *arguments],
            cwd=folder,
            env={**ENVIRONMENT, "TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"},
            text=True,
            start_new_session=True,
            preexec_fn=prepare,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )

    def await_script(self):
        self.trainer = int(self.process.stdout.readline())
        return self

    def train(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def limit_files(self, size):
        resource.prlimit(self.trainer, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def await_message(self):
        return self.process.stderr.readline()

    def own_folders(self):
        return list(self.temporary.glob("gradwhy*"))

    def end(self, typed=None):
        """Returns when every process of the job has let go of the pipes."""
        self.stdout, self.stderr = self.process.communicate(typed, timeout=PATIENCE_S)
        assert not self.own_folders()
        return self.process.returncode


@pytest.fixture
def launch(tmp_path, tmp_path_factory):
    jobs = []

    def launch(*arguments, temporary=None, **options):
        jobs.append(Job(tmp_path, temporary or tmp_path_factory.mktemp("temporary"), arguments, **options))
        return jobs[-1]

    yield launch
    for job in jobs:
        if job.process.poll() is None:
            os.killpg(job.process.pid, signal.SIGKILL)
            job.process.communicate()


# Signals

SENDERS = {
    "script": lambda job, number: os.kill(job.trainer, number),
    "gradwhy": lambda job, number: os.kill(job.process.pid, number),
    "group": lambda job, number: os.killpg(job.process.pid, number),
}
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
ENDLESS = """
import os, time
print(os.getpid(), flush=True)
with open("progress", "wb", buffering=0) as progress:
    while True:
        step()
        progress.write(b".")
        time.sleep(0.001)
"""


@pytest.mark.parametrize(
    "number, target",
    [
        (signal.SIGKILL, "group"),
        *(pytest.param(number, "script", marks=slow) for number in SIGNALS),
        *(pytest.param(number, "gradwhy", marks=slow) for number in (signal.SIGKILL, signal.SIGTERM)),
        pytest.param(signal.SIGINT, "group", marks=slow),  # Ctrl-C
    ],
)
def test_a_signal_in_mid_training_loses_only_the_last_moments(tmp_path, launch, number, target):
    write(tmp_path, ENDLESS)
    job = launch(*RUN, *SAVE, "train.py").await_script()
    chance = random.Random(f"{number} {target}")
    wanted = chance.randrange(100, 400)  # past the steps that are written at once
    (folder,) = job.own_folders()
    wait_until(lambda: min(steps_in(folder), steps_in(tmp_path / "run.gradwhy")) >= wanted)
    time.sleep(chance.random() * 0.3)  # picks the moment; nothing depends on its length
    SENDERS[target](job, number)
    assert job.end() == -number
    made = (tmp_path / "progress").stat().st_size
    saved, document = gradwhy.load(tmp_path / "run.gradwhy"), report(tmp_path)
    least = made - 1 if number == signal.SIGINT else wanted  # Python runs its exit handlers after Ctrl-C
    assert (document["verdict"], document["complete"], saved.report.verdict) == ("learning", True, "learning")
    assert least <= document["steps"] <= made + 1
    assert least <= saved.report.steps <= made + 1
    kept = saved.history["bias"].steps.tolist()
    assert kept[: least - 1] == list(range(least - 1))
    assert job.stderr.count("gradwhy: learning") == 1
    assert sorted(os.listdir(tmp_path)) == ["progress", "report.json", "run.gradwhy", "train.py"]


@pytest.mark.parametrize(
    "number, target", [(signal.SIGKILL, "gradwhy"), (signal.SIGTERM, "gradwhy"), (signal.SIGINT, "group")]
)
def test_a_signal_while_gradwhy_starts_leaves_no_script_and_no_folder(tmp_path, launch, number, target):
    write(tmp_path, "import signal\nsignal.pause()", training=False)
    job = launch(*RUN, "train.py")
    deadline = time.monotonic() + PATIENCE_S
    while not job.own_folders():  # without a pause, to come before the script does
        assert time.monotonic() < deadline
    SENDERS[target](job, number)
    assert job.end() in (-number, 1)  # Python exits with 1 if it is interrupted while it starts
    assert "launch.py" not in job.stderr


@slow
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_while_the_report_is_written_does_not_lose_it(tmp_path, launch, number):
    write(tmp_path, "", training=False)
    os.mkfifo(tmp_path / "report.json")  # holds gradwhy up until it is read
    job = launch(*RUN, "train.py")
    assert job.await_message()
    os.kill(job.process.pid, number)
    if number == signal.SIGKILL:
        job.process.wait()
    reader = call(["cat", "report.json"], tmp_path)
    assert '"no-training-seen"' in reader.stdout
    assert job.end() == (-number if number == signal.SIGKILL else 0)


@slow
@pytest.mark.parametrize(
    "ending, status",
    [("1 / 0", 1), ("os._exit(3)", 3), ("os.execlp('true', 'true')", 0)],
)
def test_every_ending_gets_a_report_and_leaves_no_folder(tmp_path, launch, ending, status):
    write(tmp_path, f"import os\nfor _ in range(20): step()\n{ending}")
    assert launch(*RUN, "train.py").end() == status
    assert report(tmp_path)["verdict"] == "learning"


def can_raise(code):
    """Python drops an exception in a weak reference's callback, and in a generator that is being closed."""
    return not code.co_flags & inspect.CO_GENERATOR and code.co_name not in ("forget", "_died")


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=slow) for seed in range(2, 10))])
def test_an_interrupt_inside_our_code_reaches_the_script_and_watching_goes_on(seed):
    """Ctrl-C in a notebook, or a signal handler that raises, can strike in any of our functions."""
    kind, calls = [KeyboardInterrupt, TimeoutError][seed % 2], iter(range(random.Random(seed).randrange(1500)))

    def strike(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OUR_FOLDER) and can_raise(frame.f_code):
            if next(calls, None) is None:
                raise kind

    def child():
        with gradwhy.watch(keep="*") as run:
            training = Training()
            training.run(seed % 4)
            with pytest.raises(kind):
                sys.setprofile(strike)
                training.run(100)
            training.run(20)
        return run.report.verdict, run.report.complete, run.report.steps >= 20, traces_in_torch()

    assert in_fork(child) == ("learning", True, True, [])


# Full disks and read-only folders


def test_a_full_temporary_folder_is_private_and_admitted(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, "train.py").await_script()
    job.train(20)
    (folder,) = job.own_folders()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    job.limit_files(0)
    job.train(80)
    assert job.end() == 0
    assert job.stdout == bits_after(100, tmp_path)
    document = report(tmp_path)
    assert (document["verdict"], document["complete"]) == ("learning", False)
    assert "observation is incomplete" in document["notes"][-1]
    assert "Traceback" not in job.stderr


@slow
def test_the_report_is_whole_if_the_disk_was_full_only_for_a_while(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, "train.py").await_script()
    job.limit_files(0)
    job.train(20)
    assert "cannot write" in job.await_message()
    job.limit_files(resource.RLIM_INFINITY)
    job.train(80)
    assert job.end() == 0
    assert [report(tmp_path)[key] for key in ("steps", "complete", "notes")] == [100, True, []]


@slow
@pytest.mark.parametrize("damage, save", [(["chmod", "500"], SAVE), (["rm", "-r"], [])])
def test_a_temporary_folder_that_is_locked_or_swept_away(tmp_path, launch, damage, save):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, *save, "train.py", as_user=True).await_script()
    subprocess.run([*damage, *job.own_folders()], check=True)
    job.train(100)
    assert job.end() == 0
    assert job.stdout == bits_after(100, tmp_path)
    document = report(tmp_path)
    assert (document["steps"], document["complete"]) == ((100, True) if save else (0, False))
    assert "no backward pass was seen" not in job.stderr


def test_no_room_for_a_temporary_folder_is_one_line_before_the_script_starts(tmp_path, launch):
    write(tmp_path, "print('ran')", training=False)
    job = launch("run", "train.py", file_limit=0)
    assert (job.end(), job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert "TMPDIR" in job.stderr


@pytest.mark.parametrize(
    "output",
    [
        ["--json", "locked/report.json"],
        ["--save", "locked/earlier.gradwhy"],  # which can be written to, but not its journal
        pytest.param(["--save", "locked/new.gradwhy"], marks=slow),
        pytest.param(["--save", "locked/"], marks=slow),
    ],
)
def test_a_read_only_folder_is_one_line_before_the_script_starts(tmp_path, launch, output):
    write(tmp_path, "print('ran')", training=False)
    (tmp_path / "locked").mkdir()
    (tmp_path / "locked" / "earlier.gradwhy").touch()
    (tmp_path / "locked").chmod(0o500)
    job = launch("run", *output, "train.py", as_user=True)
    assert (job.end(), job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert "Permission denied" in job.stderr


@slow
def test_a_folder_that_turns_read_only_costs_the_files_and_not_the_report(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    expected = bits_after(100, tmp_path)
    job = launch(*RUN, *SAVE, "train.py", as_user=True).await_script()
    tmp_path.chmod(0o500)
    job.train(100)
    assert (job.end(), job.stdout) == (1, expected)
    for words in ["learned in 100 steps", "saving to", "cannot write report.json: Permission denied"]:
        assert words in " ".join(job.stderr.split())


def test_a_full_disk_leaves_no_half_of_a_json_report(tmp_path, launch):
    write(tmp_path, "", training=False)
    job = launch(*RUN, "train.py", file_limit=10)
    assert job.end() == 1
    assert "cannot write report.json: File too large" in job.stderr
    assert (tmp_path / "report.json").read_text() == ""


@pytest.mark.parametrize("room", [0, 5000])
def test_a_run_file_that_had_no_room_does_not_block_the_next_run(tmp_path, room):
    def child():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with gradwhy.watch(save=tmp_path / "run") as run:
            Training().run(5)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return run.report.steps, run.report.notes

    steps, (note,) = in_fork(child)
    assert steps == 5
    assert "stopped at step" in note
    with gradwhy.watch(save=tmp_path / "run"):
        Training().run(3)
    assert steps_in(tmp_path / "run") == 3


# Two runs at once


@slow
@pytest.mark.parametrize("second_file", ["second.gradwhy", "run.gradwhy"])
def test_two_runs_in_one_folder_keep_apart(tmp_path, launch, second_file):
    write(tmp_path, ON_DEMAND)
    first = launch(*RUN, "--save", "run.gradwhy", "train.py")
    second = launch("run", "--json", "second.json", "--save", second_file, "train.py", temporary=first.temporary)
    for job in (first.await_script(), second.await_script(), first, second):
        job.train(20 if job is first else 35)
    first.stdout, first.stderr = first.process.communicate(timeout=PATIENCE_S)
    assert (first.process.returncode, second.end()) == (0, 0)
    assert (first.stdout, second.stdout) == (bits_after(40, tmp_path), bits_after(70, tmp_path))
    assert (report(tmp_path)["steps"], report(tmp_path, "second.json")["steps"]) == (40, 70)
    assert steps_in(tmp_path / second_file) == 70
    if second_file == "run.gradwhy":  # the later run has it
        assert "another run" in " ".join(report(tmp_path)["notes"])
        assert "as it was" not in " ".join(report(tmp_path)["notes"])
    else:
        assert steps_in(tmp_path / "run.gradwhy") == 40


def test_runs_that_start_together_do_not_refuse_each_other(tmp_path):
    refusals = []

    def keep_asking():
        for _ in range(30):
            try:
                gradwhy.watch(save=tmp_path / "run")
            except ValueError as error:
                refusals.append(error)

    threads = [threading.Thread(target=keep_asking) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (refusals, os.listdir(tmp_path)) == ([], [])


# Workers and threads

LOADING = """
if __name__ == "__main__":
    data = torch.utils.data.TensorDataset(torch.randn(480, 4))
    for (x,) in torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=1, multiprocessing_context={!r}):
        step()
    {}"""
WORKER = f"""
def work():
    for number in range(60):
        step(fault=number >= 20)
    {BITS}
if __name__ == "__main__":
    import multiprocessing, sys
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start()
    worker.join()
"""


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_change_nothing_and_make_no_file(tmp_path, launch, method):
    write(tmp_path, LOADING.format(method, BITS))
    write(tmp_path, LOADING.format("fork", BITS), name="bare.py")
    job = launch(*RUN, "--save", "runs/", "train.py")
    assert (job.end(), job.stdout) == (0, run_file(tmp_path / "bare.py", watched=False).stdout)
    assert job.stderr == "gradwhy: learning; 2 of 2 parameters learned in 30 steps\n"
    assert len(os.listdir(tmp_path / "runs")) == 1


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_trains_is_watched(tmp_path, launch, method):
    write(tmp_path, WORKER)
    job = launch(*RUN, *SAVE, "train.py", method)
    assert (job.end(), job.stdout) == (1, bits_after(20, tmp_path))
    assert faults_in(report(tmp_path)) == [("zero-gradient", SIGN_LINE)]
    assert alarms_of(gradwhy.load(tmp_path / "run.gradwhy")) == ["zero-gradient"]


@slow
def test_a_fork_that_does_not_train_adds_nothing_to_the_report(tmp_path, launch):
    source = """
        import os, sys
        for number in range(60):
            step(fault=number < 15)
            if number == 14 and not os.fork():
                sys.exit()
        os.wait()
    """
    write(tmp_path, source)
    job = launch(*RUN, "--save", "runs/", "train.py")
    assert (job.end(), report(tmp_path)["findings"]) == (0, [])
    assert len(os.listdir(tmp_path / "runs")) == 1


class Training:
    """A model and its loop. Attention is there because its fast path shows whether our mode is hidden."""

    def __init__(self, fault=False):
        torch.manual_seed(0)
        self.fault = fault
        self.encoder = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        self.net = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01, momentum=0.9)
        self.data = torch.randn(8, 3, 4)

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            out = self.net(self.encoder(self.data))
            (out.sign() if self.fault else out).sub(3).square().mean().backward()
            self.optimizer.step()
        return [parameter.tolist() for parameter in self.net.parameters()]


def alarms_of(run):
    return [finding.code for finding in run.report.findings if finding.level != "note"]


def traces_in_torch():
    """Attributes of torch's modules and classes that lead to our code, optimizer hooks, and function modes."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = {item for module in modules for item in vars(module).values() if issubclass(type(item), type)}
    found = [
        f"{owner.__name__}.{name}"
        for owner in [*modules, *classes]
        for name, item in vars(owner).items()
        if (function := FUNCTION_IN.get(type(item))) and is_ours(function(item))
    ]
    optimizer = sys.modules["torch.optim.optimizer"]
    hooks = [*optimizer._global_optimizer_pre_hooks.values(), *optimizer._global_optimizer_post_hooks.values()]
    return [*found, *filter(is_ours, hooks), *torch.overrides._get_current_function_mode_stack()]


FUNCTION_IN = {FunctionType: lambda item: item, staticmethod: attrgetter("__func__"), property: attrgetter("fget")}


def is_ours(function):
    return type(function) is FunctionType and function.__code__.co_filename.startswith(OUR_FOLDER)


def in_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def unpatched_afterwards():
    yield
    assert not traces_in_torch()


@pytest.mark.parametrize("fault", [False, True])
def test_training_in_a_thread(unpatched_afterwards, fault):
    with gradwhy.watch() as run:
        bits = in_thread(lambda: Training(fault).run(30))
    assert bits == Training(fault).run(30)
    assert (run.report.steps, run.report.complete, alarms_of(run)) == (30, True, ["zero-gradient"] * fault)


def test_backward_in_two_threads_at_once_is_admitted(unpatched_afterwards):
    first, second = Training(), Training()
    with gradwhy.watch() as run:
        hook = first.net.bias.register_hook(lambda _: in_thread(lambda: second.run(1)) and None)
        bits = first.run(10)
    hook.remove()
    assert bits == second.run(0) == Training().run(10)
    assert (run.report.complete, alarms_of(run)) == (False, [])


def test_a_process_that_can_start_no_thread_trains_on(tmp_path):
    def child():
        threading.stack_size(1 << 60)  # more than there is
        with gradwhy.watch(save=tmp_path / "run"):
            return Training().run(30)

    assert in_fork(child) == Training().run(30)
    assert steps_in(tmp_path / "run") == 30


# Nested and repeated watching


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_watches_can_stop_in_any_order(unpatched_afterwards, order):
    training = Training()
    runs = [gradwhy.watch(keep="*").start() for _ in order]
    assert traces_in_torch()
    for number in order:
        bits = training.run(4)
        runs[number].stop()
    assert bits == Training().run(12)
    assert [(runs[number].report.verdict, runs[number].report.steps) for number in order] == [
        ("learning", steps) for steps in (4, 8, 12)
    ]


def test_watching_again_and_again(unpatched_afterwards):
    training, resumed = Training(fault=True), gradwhy.watch()
    for _ in range(2):
        with gradwhy.watch() as fresh, resumed:
            training.run(12)
        assert (fresh.report.steps, alarms_of(fresh)) == (12, ["zero-gradient"])
    assert (resumed.report.steps, alarms_of(resumed)) == (24, ["zero-gradient"])


def test_a_patch_that_someone_lays_over_ours_is_kept(unpatched_afterwards):
    with gradwhy.watch():
        ours = torch.Tensor.backward
        theirs = torch.Tensor.backward = lambda *args, **kwargs: ours(*args, **kwargs)
    assert torch.Tensor.backward is theirs
    bits = Training().run(3)
    torch.Tensor.backward = ours
    with gradwhy.watch():  # which clears away what is left of the first
        assert Training().run(3) == bits


@slow
def test_watch_inside_gradwhy_run(tmp_path, launch):
    source = """
        import gradwhy
        for _ in range(2):
            with gradwhy.watch() as run:
                for _ in range(15): step(fault=True)
            print([(finding.code, finding.site.line) for finding in run.report.findings])
        for _ in range(15): step(fault=True)
    """
    write(tmp_path, source)
    job = launch(*RUN, "train.py")
    expected = [("zero-gradient", SIGN_LINE)]
    assert (job.end(), job.stdout) == (1, f"{expected}\n" * 2)
    assert faults_in(report(tmp_path)) == expected


# Other tools that hook into Python or torch

HEALTHY_THEN_FAULTY = f"for number in range(60):\n    step(fault=number >= 20)\n{BITS}"


@slow
def test_under_coverage(tmp_path, launch):
    import coverage

    write(tmp_path, HEALTHY_THEN_FAULTY + "if not net:\n    print('never')\n")
    job = launch(*RUN, "-m", "coverage", "run", "--include=train.py", "train.py")
    assert (job.end(), job.stdout) == (1, bits_after(20, tmp_path))
    assert faults_in(report(tmp_path)) == [("zero-gradient", SIGN_LINE)]
    measured = coverage.Coverage(data_file=tmp_path / ".coverage")
    measured.load()
    lines = (tmp_path / "train.py").read_text().splitlines()
    assert measured.analysis(str(tmp_path / "train.py"))[2] == [len(lines)]


@slow
def test_under_pdb(tmp_path, launch):
    write(tmp_path, HEALTHY_THEN_FAULTY)
    typed = f"break {SIGN_LINE}, number == 2\ncontinue\np out.shape\nnext\nnext\nnext\nclear 1\ncontinue\nquit\n"
    job = launch(*RUN, "-m", "pdb", "train.py")
    assert job.end(typed) == 1
    assert "torch.Size([16, 1])" in job.stdout
    assert job.stdout == call([sys.executable, "-m", "pdb", "train.py"], tmp_path, input=typed).stdout
    assert faults_in(report(tmp_path)) == [("zero-gradient", SIGN_LINE)]


@pytest.mark.parametrize("with_stack", [False, pytest.param(True, marks=slow)])
def test_under_the_torch_profiler(with_stack):
    source = f"""
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(net.parameters())
        # Its first use imports a module, whose names torch's stack tracer would read after they are freed.
        with torch.profiler.record_function("warm up"):
            pass
        with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack={with_stack}) as profile:
            for _ in range(4):
                optimizer.zero_grad()
                with torch.profiler.record_function("forward"):
                    loss = net[2](net[:2](torch.randn(8, 4)).sign()).square().mean()
                loss.backward()
                optimizer.step()
        counts = {{event.key: event.count for event in profile.key_averages()}}
        print([counts[key] for key in ("forward", "aten::addmm", "SignBackward0", "Optimizer.step#Adam.step")])
        {BITS}"""
    watched, bare = run_source(source), run_source(source, watched=False)
    assert watched.error is None
    assert bare.stdout.startswith("[4, 8, 4, 4]\nbits")
    assert watched.stdout == bare.stdout
    assert [(finding.code, finding.site.text[-6:]) for finding in watched.alarms] == [("zero-gradient", "sign()")]


def test_no_code_of_ours_is_freed_while_a_profiler_may_point_into_it():
    source = """
        import gc, sys, weakref
        net = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(net.parameters())
        with torch.profiler.record_function("warm up"):
            pass
        ran = {}
        def note(frame, *_):
            ran[frame.f_code.co_filename, frame.f_code.co_name] = weakref.ref(frame.f_code)
        sys.setprofile(note)
        for _ in range(40):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).sign().mean().backward()
            optimizer.step()
        sys.setprofile(None)
        gc.collect()
        print(any("observe" in file for file, _ in ran), [name for name, code in ran.items() if code() is None])"""
    assert run_source(source).stdout == "True []\n"


# A bug of our own, anywhere

RICH = """
import io
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
net.add_module("head", nn.Linear(4, 1))
net[1].bias.requires_grad_(False)
teacher = copy.deepcopy(net).requires_grad_(False)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu")
for number in range(4):
    x = torch.randn(8, 4, requires_grad=True)
    with torch.no_grad():
        target = teacher(x) + 1
    out = net(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    optimizer.zero_grad()
    scaler.scale(F.mse_loss(out, target) + 0.1 * slope.square().mean()).backward()
    scaler.unscale_(optimizer)
    net[0].bias.grad = net[0].bias.grad * 0.5
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    teacher.head.weight.data = 0.9 * teacher.head.weight.data + 0.1 * net.head.weight.data
    if number % 2:
        with torch.inference_mode():
            print(net.eval()(x).sum().item())
        torch.save(net.train().state_dict(), io.BytesIO())
        teacher.load_state_dict(net.state_dict())
state = [*net.state_dict().values(), *teacher.parameters(), *(s["momentum_buffer"] for s in optimizer.state.values())]
print([tensor.tolist() for tensor in state], torch.rand(1).item(), torch.is_grad_enabled())
"""
RICH_OPTIONS = {"history": True, "keep": ("*",)}


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    path = tmp_path_factory.mktemp("census") / "counts"

    def count(_):
        found = injection.Census()
        atexit.register(lambda: path.write_bytes(pickle.dumps(found)))
        sys.setprofile(found.count)

    check_healthy(run_source(RICH, sabotage=count, **RICH_OPTIONS))
    found = pickle.loads(path.read_bytes())
    assert 20 < len(found.hooks) < len(found.calls)
    return found


def check_harmless(census, trials):
    expected, harm = run_source(RICH, watched=False).stdout, {}
    for point, later in trials:
        good_calls = census.calls[point] // 2 if later else 0
        for_good = point not in census.also_outside

        def sabotage(_, point=point, good_calls=good_calls, for_good=for_good):
            injection.fail_at(point, good_calls, for_good)

        trial = f"{point}, call {good_calls + 1}"
        try:
            outcome = run_source(RICH, sabotage=sabotage, **RICH_OPTIONS)
        except EOFError:  # the fork sent nothing back
            harm[trial] = "stopping raised"
            continue
        if (outcome.error, outcome.stdout) != (None, expected):
            harm[trial] = f"training changed: {outcome.error}"
        elif outcome.report.complete or injection.MESSAGE not in str(outcome.report.notes):
            harm[trial] = "not admitted"
        elif outcome.alarms:
            harm[trial] = f"false alarm: {outcome.alarms[0].code}"
    assert not harm, "\n".join(f"{trial}: {what}" for trial, what in harm.items())


def test_a_failure_in_some_of_our_hooks(census):
    hooks = random.Random(0).sample(sorted(census.hooks), 10)
    check_harmless(census, [(point, number % 2) for number, point in enumerate(hooks)])


@slow
@pytest.mark.parametrize("later", [False, True])
def test_a_failure_in_each_of_our_hooks(census, later):
    check_harmless(census, [(point, later) for point in sorted(census.hooks)])


@slow
def test_a_failure_in_each_function_behind_the_hooks(census):
    inner = sorted(census.calls.keys() - census.hooks)
    check_harmless(census, [(point, number % 2) for number, point in enumerate(inner)])
