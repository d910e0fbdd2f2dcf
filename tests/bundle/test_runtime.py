import json

import numpy as np
import pytest

from reagent_lite.bundle.manifest import is_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.errors import InputError
from tests.serving.bundles import discrete_bundle


def test_scores_follow_the_order_of_the_choices(tmp_path):
    bundle = Bundle(discrete_bundle(tmp_path / "policy").parent)
    states = np.array([[30, 1, 1], [np.nan, 0, 2]])
    q_values, chances = bundle.score(
        states, Choices(np.array([0, 2, 5]), np.array([2, 1, 1, 0, 2]))
    )
    assert q_values.tolist() == [2, 3, 0, 1, 4]
    assert chances == pytest.approx([0.15, 0.85, 0.1, 0.1, 0.8])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"exploration": {"epsilon": 0.5}}, "changed after export"),
        ({"checksums": {}}, "fails its checksum"),
        ({"inputs": None}, "not a bundle's manifest"),
    ],
)
def test_a_changed_manifest_is_refused(tmp_path, change, reason):
    file = discrete_bundle(tmp_path) / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=reason):
        Bundle(tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", "policy.onnx"])
def test_a_torn_or_absent_file_is_named(tmp_path, name):
    file = discrete_bundle(tmp_path) / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        Bundle(tmp_path)
    file.unlink()
    with pytest.raises(InputError, match=name):
        Bundle(tmp_path)


def test_a_folder_with_other_files_is_not_ours_to_replace(tmp_path):
    assert is_bundle(discrete_bundle(tmp_path))
    (tmp_path / "notes.txt").touch()
    assert not is_bundle(tmp_path)
