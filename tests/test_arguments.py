"""`podrun.ArgumentParser`: flags that take True or False, and named configs."""

import argparse
import json

import pytest

import podrun

CONFIGS = """\
# Two of them.
small:
  rate: 1e-4
  cuts: [a, b]
  wandb: yes

large:
  base: small
  batch_size: 64  # A comment.
"""


@pytest.fixture
def parse(tmp_path):
    def run(line, configs=CONFIGS):
        path = tmp_path / "configs.yml"
        path.write_bytes(configs if isinstance(configs, bytes) else configs.encode())
        parser = podrun.ArgumentParser(configs=path)
        parser.add_argument("--rate", type=float, default="0.5")
        parser.add_argument("--batch-size", type=int, default=8)
        parser.add_argument("--cuts", nargs="*", default=[])
        parser.add_argument("--kind", choices=["sgd", "lars"])
        parser.add_argument_group("more").add_argument("--wandb", type=bool)
        options = parser.parse_args(line.split())
        return options.rate, options.batch_size, options.cuts, options.wandb

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", False),
        ("--wandb", True),
        ("--wandb TRUE", True),
        ("--wandb=false", False),
        ("--wandb --rate 1", True),
    ],
)
def test_a_boolean_takes_a_value_or_none(line, expected, parse):
    assert parse(line)[3] is expected


def test_a_flag_beats_a_config_which_beats_its_base(parse):
    assert parse("") == (0.5, 8, [], False)
    assert parse("--config large") == (1e-4, 64, ["a", "b"], True)
    assert parse("--batch-size 8 --config large --wandb False --cuts") == (1e-4, 8, [], False)
    assert parse("--config large", CONFIGS + "  rate:\n  cuts: c\n") == (0.5, 64, ["c"], True)


def test_a_config_reaches_every_kind_of_option(tmp_path):
    path = tmp_path / "configs.yml"
    path.write_text("a: {t_max: 1, lr: 2, tag: [x], quiet: yes, no-cuda: yes, sgd: 3, data: d}")
    parser = podrun.ArgumentParser(configs=path)
    parser.add_argument("--T-max", type=int, required=True)
    parser.add_argument("--lr", dest="rate", action="store", type=float)
    parser.add_argument("--tag", action="append")
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--no-cuda", dest="cuda", action="store_false")
    rivals = parser.add_mutually_exclusive_group()
    rivals.add_argument("--sgd")
    rivals.add_argument("--adam")
    parser.add_argument("--data")
    parser.add_subparsers().add_parser("train").add_argument("--fast", type=bool)
    line = "--config a --lr 5 --adam 4 train --fast"
    found = vars(parser.parse_args(line.split()))
    assert json.loads(json.dumps(found)) == {
        **{"config": "a", "config_path": str(path), "T_max": 1, "rate": 5, "tag": ["x"]},
        **{"quiet": True, "cuda": False, "sgd": None, "adam": "4", "data": "d", "fast": True},
    }
    assert parser.parse_args(["--T-max", "2"]).rate is None


@pytest.mark.parametrize(("entry", "expected"), [("amp: yes", True), ("no-amp: yes", False)])
def test_a_config_may_name_either_half_of_a_pair_of_flags(entry, expected, tmp_path):
    (path := tmp_path / "configs.yml").write_text(f"a:\n  {entry}")
    parser = podrun.ArgumentParser(configs=path)
    parser.add_argument("--amp", action=argparse.BooleanOptionalAction)
    assert parser.parse_args(["--config", "a"]).amp is expected


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CONFIGS.replace("\n", "\r\n"),
        CONFIGS.encode("utf-16"),
        "Version: 1\n" + CONFIGS,
        CONFIGS.replace("batch_size", "Batch-Size").replace("large", "LARGE"),
        CONFIGS.replace("\n  ", "\n\t").replace(": ", ":\t"),
        CONFIGS.replace("64", '"64"').replace("\n", " \n\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, parse):
    assert parse("--config large", saved) == parse("--config large")


@pytest.mark.parametrize(
    ("line", "configs", "message"),
    [
        ("--wandb maybe", CONFIGS, "'maybe' is neither True nor False"),
        ("--config-path other.yml", CONFIGS, "--config-path needs a --config"),
        ("--config huge", CONFIGS, "configs.yml; it has: small, large"),
        ("--config a --config-path nowhere", "", "cannot read nowhere: No such file"),
        ("--config a", "a:\n  rates: 1", "yml:2: rates is not an option; did you mean rate?"),
        ("--config a", "a:\n  rate: fast", "yml:2: rate: invalid float value: 'fast'"),
        ("--config a", "a:\n  kind: adam", "yml:2: kind: invalid choice: 'adam'"),
        ("--config a", "a:\n  rate: [1]", "yml:2: rate takes one value"),
        ("--config a", "a:\n  rate: {b: 1}", "yml:2: rate must be one value"),
        ("--config a", "a:\n  rate: 1\n  rate: 2", "yml:3: rate stands twice"),
        ("--config a", "a:\n  base: b\nb:\n  base: a", "yml:4: a is its own base"),
        ("--config a", "a:\n  base: b", "yml:2: there is no config 'b' to be the base"),
        ("--config a", "b: &b {}\na:\n  <<: *b", "yml:3: write `base: NAME`"),
        ("--config a", "version: 2\na: {}", "yml:1: podrun reads version: 1; write that"),
        ("--config a", "a:\n  rate:1", "yml:2: a must map options to values"),
        ("--config a", "a:\n  cuts: [", "that is not YAML"),
        ("--config a", b"a: \xe9\n", "save it as UTF-8"),
        ("--config a", "[" * 600, "nested too deeply"),
        ("--config a", "#" * (2**20 + 1), "is over 1048576 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(line, configs, message, parse, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line, configs)
    assert message in capsys.readouterr().err
