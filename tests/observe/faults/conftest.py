"""Whatever happens to gradwhy or around it, training keeps its bits, and the report says no more than it knows."""

import os
import signal

import pytest
from jobs import Job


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
