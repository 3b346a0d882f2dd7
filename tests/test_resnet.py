"""The reference applications, as their users run them."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
TRAIN = f"python {shlex.quote(str(ROOT))}/examples/resnet/train.py"
DEMO = f"python {shlex.quote(str(ROOT))}/examples/resnext/pytorch_demo.py"
RESNET50 = {
    "resnet50_mlperf_pod16_bs20": ("-n 2", 80),
    "resnet50_mlperf_pod16_lars": ("-n 2", 36),
    "resnet50_16ipus_8k_bn_pipeline": ("-n 2 -r 4 --devices-per-replica 4", 256),
}

pytestmark = pytest.mark.usefixtures("own_home")


def last_line(done):
    return done.stdout.splitlines()[-1].rpartition("<stdout>:")[2]


@pytest.fixture
def photos(tmp_path):
    """Three classes of twelve JPEG files, and two each for validation."""
    noise = np.random.default_rng(0)
    for part, count in (("train", 12), ("val", 2)):
        for label in range(3):
            (folder := tmp_path / "photos" / part / f"n{label}").mkdir(parents=True)
            for number in range(count):
                pixels = noise.integers(100, size=(12, 9 + number, 3), dtype=np.uint8)
                pixels[..., label] += 150
                image = Image.fromarray(pixels).resize((250 + 9 * number, 300))
                image.convert("L" if number == 5 else "RGB").save(folder / f"{number}.JPEG")
    return tmp_path / "photos"


@pytest.mark.long
def test_any_launcher_layout_and_memory_give_one_hash_and_so_does_a_resume(shell, few_images):
    line = f"{TRAIN} --config resnet8_test --dataset-path {few_images} --num-epochs 2 --seed 5"
    alone = shell(f"{line} --checkpoint-output-dir saved --ckpts-per-epoch 1.5 --on-demand")
    assert re.fullmatch(r"accuracy=0\.\d{4} weights=\w{16}", last_line(alone))
    assert alone.stdout.index("data ready") < alone.stdout.index("devices taken")
    saved = sorted(Path("saved").glob("step-*"))
    assert [int(one.name[5:]) for one in saved] == [3, 6, 8]

    shell(f"mkdir early; mv {saved[0]} early")
    cut = "--pipeline-cuts layer1 --pipeline-validation-model --available-memory-proportion 0.002"
    folders = "--checkpoint-input-dir early --checkpoint-output-dir both --ckpt-all-instances true"
    layout = "--num-instances 2 --num-replicas 2 --ipus-per-replica 2"
    resumed = shell(f"poprun {layout} {line} {cut} {folders} --on-demand False")
    assert "resuming after step 3" in resumed.stderr
    assert last_line(resumed) == last_line(alone)
    assert resumed.stdout.index("data ready") > resumed.stdout.index("devices taken")
    assert (Path("both/rank1") / saved[-1].name).is_dir()

    earlier = shell(f"{line} --training False --checkpoint-input-dir early")
    assert "step=3 eval_accuracy=" in earlier.stdout
    assert last_line(earlier).split()[1] != last_line(alone).split()[1]


@pytest.mark.parametrize(
    "config",
    [
        "resnet50_mlperf_pod16_bs20",
        pytest.param("resnet50_mlperf_pod16_lars", marks=pytest.mark.long),
    ],
)
def test_mlperfs_checker_misses_only_the_target_accuracy(config, shell, photos):
    small = "--image-size 32 --micro-batch-size 4 --gradient-accumulation-count 1 --num-epochs 1"
    flags = f"--dataset-path {photos} --weight-updates-per-epoch 2 --mlperf-logging"
    flags += " --tensorboard-dir board"
    done = shell(f"podrun run -n 2 {TRAIN} --config {config} {small} {flags} | tee run.log")
    assert '"status":"aborted"' in done.stdout
    assert len(list(Path("board").iterdir())) == 1
    # The last rule set that has ResNet.
    checker = "python -m mlperf_logging.compliance_checker --usage training --ruleset 4.0.0"
    report = shell(f"{checker} run.log", code=1).stderr
    assert [line for line in report.splitlines() if not line.startswith("INFO")] == [
        "WARNING -  Failed checks for eval_accuracy : v['value'] >= 0.7590 and v['value'] < 1.0",
        "ERROR - FAILED",
    ]


def test_a_corrupt_image_is_named_and_ends_the_job(shell, photos):
    corrupt = photos / "train/n1/3.JPEG"
    corrupt.write_bytes(corrupt.read_bytes()[:900])
    flags = (
        f"--dataset imagenet --dataset-path {photos} --global-batch-size 36 --micro-batch-size 6"
    )
    failed = shell(f"podrun run -n 2 {TRAIN} {flags} --num-workers 1", code=1)
    *_, error, verdict = failed.stderr.splitlines()
    assert f"error: cannot read the image {corrupt}" in error
    assert re.match(r"podrun: error: instance \d on host \S+ exited with code 1", verdict)


@pytest.mark.long
def test_the_parts_in_one_process(shell, photos, tmp_path):
    options = f"-x -q -p no:cacheprovider --noconftest --basetemp {tmp_path}/inner"
    shell(f"PHOTOS={photos} python -m pytest {options} {ROOT}/tests/in_job/test_resnet_parts.py")


def test_the_demo_ends_with_the_throughput_of_all_replicas(shell):
    flags = "--batch-size 2 --available-memory-proportion 0.8 --iterations 1"
    done = shell(f"podrun run --no-tags -n 2 {DEMO} {flags} 2>&1")
    assert re.fullmatch(r"bs:2,amp:0\.8,mean_throughput:\d+\.\d", last_line(done))


@pytest.mark.long
def test_the_demo_runs_out_of_memory_unless_it_works_in_pieces(shell):
    # In small pieces it peaks a little above 800 MiB, and in large ones above 850.
    line = f"podrun run --memory-limit 850MiB {DEMO} --batch-size 64 --iterations 1"
    assert "mean_throughput" in shell(f"{line} --available-memory-proportion 0.1").stdout
    assert "out of memory" in shell(f"{line} --available-memory-proportion 1", code=137).stderr


@pytest.mark.long
def test_compiled_blocks_go_through_the_cache_and_give_one_hash(shell):
    line = f"{TRAIN} --synthetic-data --weight-updates-per-epoch 2 --validation False --compile"
    first = shell(f"podrun run --no-tags --cache cache {line}")
    compiled = set(Path("cache").rglob("*.so"))
    assert compiled
    less = "--available-memory-proportion 0.0003"
    assert last_line(shell(f"podrun run --no-tags -n 2 --cache cache {line} {less}")) == last_line(
        first
    )
    assert set(Path("cache").rglob("*.so")) == compiled


@pytest.mark.long
@pytest.mark.parametrize("config", RESNET50)
def test_resnet50_takes_real_steps(config, shell, photos):
    layout, batch = RESNET50[config]
    flags = f"--dataset-path {photos} --global-batch-size {batch} --weight-updates-per-epoch 2"
    done = shell(
        f"podrun run {layout} {TRAIN} --config {config} {flags} --num-epochs 1 "
        "--learning-rate 0.05 --pipeline-validation-model"
    )
    first, second = map(float, re.findall(r" loss=(\S+)", done.stdout))
    assert second < first < 8
    assert "in turn" not in done.stderr


@pytest.mark.long
def test_resnet8_reaches_90_percent_with_one_hash(shell):
    line = f"{TRAIN} --config resnet8_fashion_mnist"
    ends = [shell(f"podrun run --no-tags -n {n} {line}", secs=3600) for n in (1, 2, 3)]
    (end,) = set(map(last_line, ends))
    assert float(re.match(r"accuracy=(\S+)", end)[1]) >= 0.9
