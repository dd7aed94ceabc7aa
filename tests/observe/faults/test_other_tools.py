"""Tools that also hook into Python or torch."""

import sys

import pytest
from command import call, report, write
from harness import run_source
from jobs import BITS, RUN, SIGN_LINE, bits_after, faults_in, slow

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
