"""`podrun report`, as a real browser shows it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

MARKUP = "<script>document.title='ran'</script><img src=x>"
TRAINING = """
    import podrun
    job = podrun.init()
    with podrun.Checkpoints(flag("checkpoint-output-dir", "saved"), {}) as checkpoints:
        for step in range(1, 21):
            time.sleep(0.05 * (INSTANCE == int(flag("seed"))))
            checkpoints.after_step()
            job.report(loss=1 / step, eval_accuracy=step / 20, **{"<i>loss": float("nan")})
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert path, "install Chromium, or name it in CHROMIUM"
        own = os.environ | {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("chromium"))}
        yield playwright.chromium.launch(executable_path=path, args=quiet, env=own)


@pytest.fixture
def opened(browser, shell):
    def open_report(subjects):
        path = Path(shell(f"podrun report {subjects}").stdout.strip()).absolute()
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert (requests, complaints, page.title()) == ([path.as_uri()], [], "podrun report")
        assert page.locator("script, img, i").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    return open_report


def test_a_sweep_has_a_heat_map_with_its_failures_and_a_plot_against_memory(pretend, shell, opened):
    pretend.does("""
        size = int(flag("size"))
        held = bytearray(1 << 60) if size == 3 else b"x" * (size << 24)
        assert flag("kind") == "plain" or size == 1
        print(10 * size + len(flag("kind")) / 100)
    """)
    shell(f"""podrun sweep -p size=1:4 -p "kind=plain,{MARKUP}" python3 train.py""")
    page = opened("sweep_*.json")
    heat_map, scatter = page.locator("svg").all()
    labels = [text.strip() for text in heat_map.locator("text").all_text_contents()]
    assert labels[-6:] == ["10.05", "10.48", "20.05", "failed", "OOM", "OOM"]
    assert f"{MARKUP[:6]}…{MARKUP[-18:]}" in labels
    fills = heat_map.locator("rect:not([fill=none])").evaluate_all(
        "all => all.map(one => one.getAttribute('fill'))"
    )
    assert len(set(fills)) == 5
    # The best takes more memory, and is faster: it lies to the right, and higher.
    first, _, best, _ = (dot.bounding_box() for dot in scatter.locator("circle").all())
    assert (best["x"] > first["x"] + 100, best["y"] < first["y"] - 100) == (True, True)
    assert opened(".").content() == page.content()


def test_runs_have_their_curves_side_by_side_and_the_straggler_is_named(pretend, shell, opened):
    pretend.does(TRAINING)
    shell(f"""podrun experiment --config c -r 3 -n 3 --seed 1,2 --experiment-name "{MARKUP}" """)
    (run,) = json.loads(shell("podrun report --json; rm -r home").stdout)["runs"]
    assert (run["straggler"]["instance"], run["straggler"]["cause"]) == (2, "compute")
    page = opened("checkpoints/POD3/* -o runs.html")
    assert opened("checkpoints").content() == page.content()
    loss, marked_up, accuracy, *splits = page.locator("figure").all()
    assert loss.bounding_box()["y"] == marked_up.bounding_box()["y"]
    assert loss.locator("polyline[stroke-width='2']").count() == 2
    assert "<i>loss is not finite at step 1." in marked_up.inner_text()
    assert accuracy.locator("circle").count() == 40
    for seed, split in zip((1, 2), splits, strict=True):
        assert split.inner_text().startswith(f"{MARKUP}, seed {seed}: instance {seed} on ")
        assert split.locator("rect").count() == 21
    assert page.locator("tr").nth(1).locator("td").all_inner_texts()[3:6] == ["3", "3", "1"]


def test_two_runs_show_what_differs_and_where_their_weights_part(own_home, shell, script, opened):
    program = script("""
        import sys, torch, podrun.torch
        torch.manual_seed(0)
        model, data = torch.nn.Linear(4, 1), torch.utils.data.TensorDataset(torch.randn(44, 4))
        replicas = podrun.torch.Replicas(model)
        loader = podrun.torch.Loader(data, global_batch_size=4, micro_batch_size=2)
        for step, batch in enumerate(loader, 1):
            model.zero_grad()
            replicas.backward(lambda model, samples: (model(samples[0]).square().sum(), 2), batch)
            with torch.no_grad():
                model.weight -= (0.2 if step == int(sys.argv[2]) else 0.1) * model.weight.grad
    """)
    for name, count, step in [("base", 1, 0), ("wide", 2, 0), ("odd", 1, 6)]:
        shell(f"podrun run --name {name} -n {count} python {program} --odd-step {step}")
    runs = json.loads(shell("podrun report --json base wide odd").stdout)["runs"]
    assert [run["beside_first"] for run in runs[1:]] == [
        {
            "differences": [["instances", "1", "2"], ["replicas", "1", "2"]],
            "weights": {"same_until": 11, "differ_at": None},
        },
        {
            "differences": [["command", "--odd-step 0", "--odd-step 6"]],
            "weights": {"same_until": 3, "differ_at": 7},
        },
    ]
    text = opened("base wide odd").inner_text("body")
    assert "the same up to step 11" in text
    assert "the same after step 3, and part by step 7" in text


def test_a_sharded_run_compares_with_a_whole_one(own_home, shell, script, opened):
    program = script("""
        import sys, torch, podrun.torch
        torch.manual_seed(0)
        model = torch.nn.Linear(200, 200)
        replicas, optimizer = podrun.torch.Replicas(model), torch.optim.Adam(model.parameters())
        data = torch.randn(16, 200)
        for batch in podrun.torch.Loader(data, global_batch_size=4, micro_batch_size=2):
            optimizer.zero_grad()
            replicas.backward(lambda model, samples: (model(samples).square().sum(), 2), batch)
            optimizer.param_groups[0]["lr"] *= float(sys.argv[1])
            optimizer.step()
            podrun.init().report(loss=7)
    """)
    shell(f"podrun run --name whole python {program} 1")
    for name, factor in [("same", 1), ("other", 2)]:
        shell(f"podrun run --name {name} -n 2 --shard weights python {program} {factor}")
    runs = json.loads(shell("podrun report --json whole same other").stdout)["runs"]
    assert [run["beside_first"]["weights"] for run in runs[1:]] == [
        {"same_until": 3, "differ_at": None},
        {"same_until": 0, "differ_at": 1},
    ]
    # The program's own loss has the curve to itself.
    corners = opened("whole").locator("polyline[stroke-width='2']").get_attribute("points").split()
    assert (len(corners), len({corner.split(",")[1] for corner in corners})) == (4, 1)
    assert runs[0]["record"]["metrics"] == {"loss": 7}


@pytest.mark.long
def test_keras_runs_compare_too(own_home, shell, script, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    program = script("""
        import sys, keras, numpy, podrun.keras
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(1)])
        podrun.keras.distribute(model, micro_batch_size=2)
        model.compile(keras.optimizers.SGD(float(sys.argv[1])), "mse")
        model.fit(numpy.ones((20, 3)), numpy.ones(20), batch_size=4, verbose=0)
    """)
    for name, count, rate in [("base", 1, 0.1), ("same", 2, 0.1), ("other", 1, 0.2)]:
        shell(f"podrun run --name {name} -n {count} python {program} {rate}")
    runs = json.loads(shell("podrun report --json base same other").stdout)["runs"]
    assert [run["beside_first"]["weights"] for run in runs[1:]] == [
        {"same_until": 5, "differ_at": None},
        {"same_until": 0, "differ_at": 1},
    ]


def test_reports_without_steps_make_a_curve_too(pretend, shell, opened):
    pretend.does("import podrun; [podrun.init().report(loss=1 / one) for one in range(1, 9)]")
    shell("podrun run python3 train.py")
    corners = opened("").locator("polyline[stroke-width='2']").get_attribute("points").split()
    assert len({corner.split(",")[0] for corner in corners}) == 8


def test_it_replaces_its_own_page_and_no_other(own_home, shell):
    shell("podrun run true; podrun report; podrun report; echo mine > report.html")
    assert "podrun did not write it" in shell("podrun report", code=2).stderr
    assert Path("report.html").read_text() == "mine\n"


def test_a_failed_job_without_metrics_has_a_page_too(own_home, shell, opened):
    shell("podrun run false", code=1)
    text = opened("").inner_text("body")
    assert "failed: instance 0" in text
    assert "No run has reported its loss." in text


@pytest.mark.parametrize(
    ("subjects", "message"),
    [
        ("", 'there is no job "last"'),
        ("absent.json", "cannot read the sweep in absent.json"),
        ("train.py", "cannot read the sweep in train.py"),
        ("newer.json", "a newer podrun wrote it"),
        ("huge.json", "it is over 256 MiB"),
        (".", "has no experiment and no sweep"),
    ],
)
def test_what_cannot_be_reported_is_named(subjects, message, pretend, shell):
    Path("newer.json").write_text('{"version": 2}')
    shell("truncate -s 257M huge.json")
    assert message in shell(f"podrun report {subjects}", code=2).stderr
    assert not Path("report.html").exists()
