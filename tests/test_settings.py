import pytest

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings, layered, load_settings, to_yaml


def test_overrides_beat_the_file_and_leave_its_other_keys(tmp_path):
    (tmp_path / "s.yaml").write_text("gamma: 0.5\ntraining:\n  steps: 10\n  batch_size: 32\n")
    settings = load_settings(tmp_path / "s.yaml", ["training.steps=1e3", "network.hidden=[8, 4]"])
    assert (settings.gamma, settings.training.steps, settings.training.batch_size) == (
        0.5,
        1000,
        32,
    )
    assert settings.network.hidden == [8, 4]
    assert "seed" not in settings.model_fields_set


def test_resolved_settings_read_back_the_same(tmp_path):
    settings = load_settings(None, ["columns.action=007", "time_unit=2h", "tune.space.gamma=[0.9]"])
    (tmp_path / "s.yaml").write_text(to_yaml(settings))
    assert load_settings(tmp_path / "s.yaml").model_dump() == settings.model_dump()
    assert settings.time_unit == 7200


@pytest.mark.parametrize("name", ["007", "no", "1:30", "2024-01-01", "5"])
def test_a_name_stays_as_it_was_written(name):
    assert load_settings(None, [f"columns.action={name}"]).columns.action == name


def test_a_name_below_a_section_may_hold_dots():
    assert load_settings(None, ["gate.guardrails.a.b=1"]).gate.guardrails == {"a.b": 1}


def test_layering_keeps_what_the_upper_layer_does_not_state():
    settings = layered({"training": {"steps": 5, "n_step": 2}}, Settings(training={"steps": 7}))
    assert (settings.training.steps, settings.training.n_step) == (7, 2)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("gama=0.9", "Did you mean 'gamma'"),
        ("logs.ds_start=13/03/2024", "year first"),
        ("steps=9", "Did you mean 'training.steps'"),
        ("trainig.steps=9", "'trainig.steps'. Did you mean 'training.steps'"),
        ("gamma=.nan", "gamma"),
        ("training.steps=-1", "training.steps cannot be -1"),
        ("training.steps=true", "steps cannot be true"),
        ("training=3", "training"),
        ("gamma", "dotted.key=value"),
        ("network.hidden=[1,", "not valid YAML"),
        ("time_unit=soon", "30s"),
        ("policy={epsilon: 0.1, temperature: 1}", "not both"),
        ("split={validation: 0.5, test: 0.5}", "less than 1"),
    ],
)
def test_a_wrong_setting_is_named(override, named):
    with pytest.raises(InputError, match=named):
        load_settings(None, [override])


def test_a_key_given_twice_is_refused_with_its_line(tmp_path):
    (tmp_path / "s.yaml").write_text("gamma: 0.5\nseed: 1\ngamma: 0.6\n")
    with pytest.raises(InputError, match=r"line 3.*'gamma' is given twice"):
        load_settings(tmp_path / "s.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["größe", "café", "São Paulo", "coût en €", "°C"])
def test_a_file_gives_the_same_settings_however_it_was_saved(encoding, name, tmp_path):
    text = f"columns:\r\n  reward: {name}\r\n"
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    assert load_settings(tmp_path / "s.yaml").columns.reward == name


@pytest.mark.parametrize("name", ["±€", "é" * 4000, "😀" * 4001], ids=len)
def test_utf_8_that_is_no_prose_is_not_taken_for_another_encoding(name, tmp_path):
    (tmp_path / "s.yaml").write_text(f"columns.reward: {name}\n", encoding="utf-8")
    assert load_settings(tmp_path / "s.yaml").columns.reward == name


def test_a_file_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "s.yaml").write_bytes(b"\x81\x8d\xff")
    with pytest.raises(InputError, match="UTF-8"):
        load_settings(tmp_path / "s.yaml")
