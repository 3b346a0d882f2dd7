"""Runs every `sh`, `python` and `diff` block of the README and the manual, and checks links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Long runs are cut short, and the test command must not start itself.
REPLACED = {
    "scripts/bench": "scripts/bench --quick",
    "python bench/replicas.py": "python bench/replicas.py --rounds 1 --steps 1",
    "python bench/watching.py": "python bench/watching.py --quick",
    "exact.py": "exact.py --data $FEW_IMAGES",
    "with_keras.py": "with_keras.py --data $FEW_IMAGES",
    "with_jax.py": "with_jax.py --data $FEW_IMAGES",
    "python bench/keras_and_jax.py": "python bench/keras_and_jax.py --quick",
    "python bench/trainers.py": "python bench/trainers.py --rounds 1 --steps 1",
    "python bench/cache.py": "python bench/cache.py --rounds 1 --only jax",
    "python bench/pipeline.py": "python bench/pipeline.py --rounds 1 --steps 1",
    "python bench/memory.py": "python bench/memory.py --image-size 32",
    "python bench/sharding.py": "python bench/sharding.py --layers 1 --steps 1 --instances 2",
    "python bench/resume.py": "python bench/resume.py --megabytes 10",
    "python bench/data_check.py": "python bench/data_check.py --steps 8",
    "python bench/phases.py": "python bench/phases.py --steps 8",
    "python bench/recovery.py": "python bench/recovery.py --instances 2 --kills 1 --period 30",
    "python bench/limits.py": "python bench/limits.py --rounds 1 --only broadcast",
    "python bench/audit.py": "python bench/audit.py --pairs 1",
    "--config resnet8_test": "--config resnet8_test --dataset-path $FEW_IMAGES",
    "ddp.py": "ddp.py --data $FEW_IMAGES",
    "python train.py": "python $README_PROGRAM",
    # tests/test_package.py does it in full.
    "pip install": "pip install --dry-run --no-build-isolation",
    # The release build would take ten minutes. The long tests make it.
    "cargo run --release": "cargo run --profile test",
    "scripts/test": "bash -nv scripts/test",
    # tests/hosts runs these, and the blocks of hosts.md and kubernetes.md, on a cluster.
    "-H node0,node1": "-H localhost",
    "python bench/links.py": "python bench/links.py --help",
    "python bench/hosts.py": "python bench/hosts.py --help",
    "python bench/kubernetes_start.py": "python bench/kubernetes_start.py --help",
}
# Blocks with one of these are long runs even so.
LONG = re.compile(
    r"python bench/|scripts/bench|cargo (bench|doc)|podrun verify|/resne|/candle|/distilgpt2"
    r"|import podrun\.(accelerate|lightning|transformers)"
)


def marks(block):
    # With more ranks than cores the MPI peers yield, and starve beside a busy process.
    alone = [pytest.mark.alone] * ("scripts/bench" in block)
    return [pytest.mark.long, *alone] if LONG.search(block) else []


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(block, id=f"{page.name}-{number}", marks=marks(block))
        for page in PAGES
        if page.name not in ("hosts.md", "kubernetes.md")
        for number, block in enumerate(pattern.findall(page.read_text()), start=1)
    ]


@pytest.mark.parametrize("block", blocks("python"))
def test_the_programs_work(block, shell, script, tmp_path):
    assert shell(f"cd {tmp_path}; podrun run -n 2 python {script(block)}").stdout


@pytest.mark.parametrize("block", blocks("diff"))
def test_a_port_takes_ten_lines_at_most_and_is_exact(block, shell, script):
    lines = block.splitlines()
    before, after = ("\n".join(one[1:] for one in lines if one[:1] != sign) for sign in "+-")
    assert sum(line.startswith("+") for line in lines) <= 10
    plain = shell(f"python {script(before)}").stdout
    ported = shell(f"python {script(after)}").stdout
    assert shell(f"podrun run --no-tags -n 2 -r 3 python {script(after)}").stdout == 2 * ported
    assert ported != plain


@pytest.mark.parametrize("block", blocks("sh"))
def test_the_commands_work(block, shell, script, few_images, monkeypatch, tmp_path):
    monkeypatch.setenv("PODRUN_HOME", str(tmp_path))
    monkeypatch.setenv("FEW_IMAGES", str(few_images))
    monkeypatch.setenv("README_PROGRAM", str(script(blocks("python")[0].values[0])))
    for command, shorter in REPLACED.items():
        block = block.replace(command, shorter)
    done = shell(block)
    assert done.stdout or done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_pages_by_task_name_every_option(shell):
    manual = "".join(page.read_text() for page in PAGES if page.name != "commands.md")
    helps = shell(
        """
        for one in run verify status logs stop profile demo bench doctor 'cache prune' \\
            'partition create' 'partition resize' experiment time sweep report export
        do podrun $one --help; done
        poprun --help; vipu --help; vipu create partition --help
        """
    ).stdout
    options = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", helps, re.MULTILINE)) - {"--help"}
    assert len(options) > 10
    assert {option for option in options if option not in manual} == set()


def test_bash_completes_commands_and_options(shell):
    def completed(*words):
        setting = f"COMP_WORDS=(podrun {' '.join(words)}); COMP_CWORD={len(words)}"
        asking = f"_podrun podrun {words[-1]} {('podrun', *words)[-2]}; echo ${{COMPREPLY[@]}}"
        return shell(f"source <(podrun completions bash); {setting}; {asking}").stdout.split()

    assert completed("ver") == ["verify"]
    assert completed("run", "--stall") == ["--stall-warning", "--stall-timeout"]


def test_the_command_installs_without_python(shell, tmp_path):
    line = "cargo install --locked --path crates/cli"
    assert line in (ROOT / "docs/install.md").read_text()
    done = shell(f"{line} --profile test --root {tmp_path}; {tmp_path}/bin/podrun demo")
    assert "weights=" in done.stdout


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`((?:crates|python)/[^`]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []
