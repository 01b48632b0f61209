"""The Dockerfile's two targets, as `docker build` and `docker run` have them."""

import secrets
import shutil

import pytest

from containers import ROOT, docker, inspect
from processes import SMALL, wait_for

CONFINED = "--rm", "--read-only", "--tmpfs=/tmp", "--network=none", "--volume=/models"


@pytest.fixture(scope="module")
def build(offline):
    def run(target):
        arguments = [f"--build-arg={name}={value}" for name, value in offline.items()]
        words = "--load", "--file=deploy/Dockerfile", "--network=none", "--progress=plain"
        tag = f"twinpool-test:{target}"
        words += *arguments, f"--target={target}", f"--tag={tag}"
        return tag, docker("buildx", "build", *words, ".", cwd=ROOT)

    return run


def test_a_change_to_the_python_code_compiles_and_installs_nothing_else(build):
    def changed():
        added, text = ROOT / "cli/added_by_a_test.py", secrets.token_hex()
        added.write_text(f"print({text!r})\n")
        try:
            image, log = build("cpu")
        finally:
            added.unlink()
        assert (
            docker("run", *CONFINED, image, "python", "-m", "twinpool.cli.added_by_a_test") == text
        )
        return inspect(image)["RootFS"]["Layers"], log

    # Compose builds its services at once, and that can leave a stage out of BuildKit's cache.
    before, _ = changed()
    after, log = changed()
    assert sum(old != new for old, new in zip(before, after, strict=True)) <= 2
    assert "Building CXX" not in log and "Successfully installed twinpool" in log, log


def test_a_model_folder_of_the_host_is_served_with_no_hub(projects, hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    model = shutil.copytree(hub.models[SMALL].folder, folder / "small")
    for path in folder, model, *model.iterdir():
        path.chmod(0o755)
    (model / "model.safetensors").chmod(0o700)
    settings = {"MODEL": "/mnt/models/small", "SERVED_MODEL_NAME": "small", "MAX_CONTEXT": 1024}
    # Any native decoder can be pooled.
    settings |= {"EMBEDDING_MODEL": "/mnt/models/small", "COMPOSE_PROFILES": "embedder"}
    stack = projects("folder", MODEL_FOLDER=folder, HF_HUB_OFFLINE=1, **settings)
    stack.compose("up", "-d")
    wait_for(lambda: "cannot read /mnt/models/small/model.safetensors" in stack.log("router"))
    (model / "model.safetensors").chmod(0o755)
    stack.compose("down")
    stack.up()
    assert [each.id for each in stack.openai.models.list()] == ["small", "/mnt/models/small"]
    stack.wait_for_workers(3)
    (embedded,) = stack.openai.embeddings.create(model="/mnt/models/small", input="Hi").data
    assert len(embedded.embedding) == 576
    assert stack.chat("split") == stack.chat("local")


@pytest.mark.cuda
@pytest.mark.parametrize("command", ["", "twinpool prefill", "twinpool decode --device cuda:0"])
def test_the_cuda_image_stops_where_there_is_no_gpu(build, command):
    script = f"{command or ' '.join(inspect(build('cuda')[0])['Config']['Cmd'])}; echo status $?"
    line, status = docker("run", *CONFINED, build("cuda")[0], "sh", "-c", script).splitlines()
    assert "install NVIDIA's driver" in line and "Container Toolkit" in line
    assert status == "status 1"


@pytest.mark.cuda
def test_triton_finds_a_driver_where_gke_mounts_it_and_can_compile(build):
    script = """
        echo 'void nothing(void) {}' | gcc -shared -x c - -o /usr/local/nvidia/lib64/libcuda.so.1
        python -c 'import ctypes; ctypes.CDLL("libcuda.so.1").nothing()'
        python -c 'from triton.backends.nvidia import driver; driver.CudaUtils()' 2>/dev/null || :
        ls /models/triton/*/
    """  # The stand-in has none of the driver's functions, so Triton's module cannot be loaded.
    driver = "--tmpfs=/usr/local/nvidia/lib64:exec,mode=1777"
    assert "cuda_utils" in docker("run", *CONFINED, driver, build("cuda")[0], "sh", "-ec", script)
