from inspect import signature

import pytest
from factories import ROOT
from nbt_apps.cli.train import run_consensus

from nbt import NbtError
from nbt.models.file import load_model
from nbt.training.config import SelfCriticalConfig, TrainConfig, load_config


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("model: {hiden: 3}", r"model\.hiden"),
        ("epochs: -1", r"epochs.*got -1"),
        ("a: [", "not valid YAML"),
        ("data:\n  min_word_count: 1\ndata:\n  max_words: 30\n", "line 3: duplicate key 'data'"),
        ("data: {max_words: 30, 'max_words': 40}", "duplicate key 'max_words'"),
        ("epochs: .inf", "epochs.*finite"),
        ("learning_rate: .nan", "learning_rate"),
        ("max_grad_norm: inf", "max_grad_norm.*finite"),
        ("self_critical: {prices: {wrong_box: .inf}}", "wrong_box.*finite"),
        ("model: {dropout: .nan}", r"model\.dropout"),
        ("epochs: 1.0e+308", "epochs"),
        ("validations: 1000000000000", "validations"),
        ("batch_parts: 1000000000000", "batch_parts"),
        ("seed: 100000000000000000000", "seed"),
        ("model: {hidden: 16000000000}", r"model\.hidden"),
        ("model: {regions: {grid_side: 1000000}}", "grid_side"),
        ("seed: 2027-13-45", "not valid YAML"),
        ("seed: !!bool maybe", "not valid YAML"),
        ("a: &a {x: 1}\nb: {<<: *a}", "line 2"),
        ("- epochs", "top level"),
        pytest.param("[" * 20_000, "not valid YAML", id="deep"),
        pytest.param("#" * 200_000, "larger than", id="large"),
    ],
)
def test_load_config_explains_invalid_file(tmp_path, text, expected_message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(NbtError, match=expected_message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_load_config_reads_common_encodings(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes("data: {category_names: catégories.txt}\r\n".encode(encoding))
    assert load_config(tmp_path / "run.yaml").data.category_names == "catégories.txt"


def test_load_config_accepts_empty_file(tmp_path):
    (tmp_path / "run.yaml").touch()
    assert load_config(tmp_path / "run.yaml") == TrainConfig()


def test_load_config_selects_self_critical_from_file(tmp_path):
    (tmp_path / "run.yaml").write_text("self_critical: {samples: 3}")
    config = load_config(tmp_path / "run.yaml")
    defaults = load_config(None, self_critical=True)
    assert config == defaults.model_copy(update={"self_critical": SelfCriticalConfig(samples=3)})
    assert config.learning_rate < load_config(None).learning_rate


def test_shipped_configs_match_shipped_model():
    model = load_model()
    first_stage = load_config(ROOT / "eval/configs/first.yaml")
    assert TrainConfig(**model.history.base.config, optimizer="adamw") == first_stage
    second_stage = load_config(ROOT / "eval/configs/self-critical.yaml", base=first_stage.model)
    assert TrainConfig(**model.history.config, optimizer="adamw", model=model.network.config) == second_stage
    assert model.reranker.weight == signature(run_consensus).parameters["weight"].default
