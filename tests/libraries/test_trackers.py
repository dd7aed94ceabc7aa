"""A trial of `gradwhy check` reports to no tracker and uploads nothing, even where the script names its server."""

import http.server
import json
import subprocess
import sys
import threading

import psutil
import pytest
from command import ENVIRONMENT, gradwhy, write

USES = {
    "wandb": """
        import wandb
        wandb.login(key="0" * 40, host=server)
        run = wandb.init(project="p", mode="online", settings=wandb.Settings(base_url=server))
        train()
        wandb.log({"loss": 1})
        run.finish()""",
    "mlflow": """
        import mlflow
        mlflow.set_tracking_uri(server)
        mlflow.set_experiment("p")
        with mlflow.start_run():
            train()
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact(__file__)""",
    "comet_ml": """
        import comet_ml
        experiment = comet_ml.start(api_key="key", project_name="p")
        train()
        experiment.log_metric("loss", 1)
        experiment.end()""",
    "huggingface_hub": """
        from huggingface_hub import HfApi, create_repo
        name = create_repo("someone/model", token="none").repo_id
        train()
        HfApi().upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id=name, token="none")""",
}
START = "import os\nserver = os.environ['HF_ENDPOINT']\ndef train():\n    for _ in range(5):\n        step()\nif True:"
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            self.server.was_reached.set()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.was_reached = threading.Event()
        threading.Thread(target=made.serve_forever).start()
        yield made
        made.shutdown()


@pytest.mark.parametrize("tracker", USES)
def test_only_the_plain_script_reaches_its_server(tmp_path, server, tracker):
    write(tmp_path, START + USES[tracker])
    address = f"http://127.0.0.1:{server.server_port}"
    variables = {**NO_TELEMETRY, "HOME": str(tmp_path), "HF_ENDPOINT": address, "WANDB_BASE_URL": address}
    variables |= {"COMET_URL_OVERRIDE": f"{address}/clientlib/", "NO_PROXY": "127.0.0.1"}
    result = gradwhy(tmp_path, "check", "--json", "-", "train.py", env=variables)
    assert (result.returncode, json.loads(result.stdout)["run"]["ending"]) == (0, "finished"), result.stderr
    assert not server.was_reached.is_set()

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    plain = psutil.Popen([sys.executable, "train.py"], cwd=tmp_path, env=ENVIRONMENT | variables, **quiet)
    was_reached = server.was_reached.wait(60)
    for process in (*plain.children(recursive=True), plain):
        process.kill()
    plain.wait()
    assert was_reached
