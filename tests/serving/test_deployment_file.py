"""Reading and writing a deployment, and the assignment of units."""

import numpy as np
import pytest

from reagent_lite.errors import InputError
from reagent_lite.serving.deployment import (
    assign_arm,
    bundle_path,
    read_deployment,
    unit_hash,
    write_deployment,
)

TEXT = """\
experiment: café  # salts the assignment
arms:
  control: {bundle: runs/first}
  candidate: {bundle: runs/second, share: 0.05}
shadow: [runs/third]
ramp: [0.05, 0.25, 1.0]
"""


def test_the_hash_is_the_documented_one_for_good():
    # The digest is from `printf 'spring\00017' | b2sum -l 64`.
    assert (
        unit_hash("spring", 17) == unit_hash("spring", "17") == (0xC037451C9527670D >> 11) / 2**53
    )


def test_shares_hold_and_a_ramp_only_moves_units_to_the_candidate():
    def candidates(experiment, share):
        return np.array([assign_arm(experiment, n, share) == "candidate" for n in range(20_000)])

    groups = {share: candidates("spring", share) for share in (0, 0.05, 0.5, 1)}
    for share, group in groups.items():
        assert abs(group.mean() - share) <= 4 * np.sqrt(share * (1 - share) / len(group))
    assert groups[0.5][groups[0.05]].all()
    assert abs(np.corrcoef(groups[0.5], candidates("summer", 0.5))[0, 1]) < 4 / np.sqrt(20_000)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        f"---\n{TEXT.replace('0.05}', '5e-2}').strip()}".encode(),
        TEXT.replace("[runs/third]", "runs/third").replace("0.05}", "'0.05'}").encode(),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "exponent", "scalars"],
)
def test_a_file_as_editors_save_it_is_read_and_rewritten(tmp_path, content):
    clean, odd = tmp_path / "clean.yaml", tmp_path / "odd.yaml"
    clean.write_text(TEXT, encoding="utf-8")
    odd.write_bytes(content)
    assert read_deployment(odd) == read_deployment(clean)
    write_deployment(odd, read_deployment(odd).with_share(0.25))
    assert read_deployment(odd) == read_deployment(clean).with_share(0.25)


def test_a_new_share_keeps_the_comments_the_mode_and_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    file, link = tmp_path / "real" / "spring.yaml", tmp_path / "current"
    file.write_text(TEXT, encoding="utf-8")
    file.chmod(0o640)
    link.symlink_to(file)
    write_deployment(link, read_deployment(link).with_share(0))
    assert file.read_text(encoding="utf-8") == TEXT.replace("share: 0.05", "share: 0.0")
    assert (file.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert bundle_path(link, "runs/first") == tmp_path / "real" / "runs/first"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "is not a deployment"),
        (TEXT[-60:], "", "is not valid YAML"),
        ("  control", "\tcontrol", "line 3 is not valid YAML"),
        ("shadow:", "ramp:", "'ramp' is given twice"),
        ("experiment: café", "", "experiment is required"),
        ("shadow:", "shadows:", "Did you mean shadow"),
        ("candidate:", "treatment:", "The keys there are control, candidate"),
        (", share: 0.05", "", "arms.candidate.share is required"),
        ("0.05}", "5}", "0.05 for 5%"),
        ("0.05}", "5%}", "0.05 for 5%"),
        ("0.05}", ".nan}", "0.05 for 5%"),
        ("0.05}", "true}", "share cannot be true"),
        ("first}", "first, share: 0.95}", "Remove arms.control.share"),
        ("first}", "first, caller: true}", "either `bundle: PATH` or `caller: true`"),
        ("first}", "first, epsilon: 0.1}", "a bundle has its own exploration"),
        ("{bundle: runs/first}", "runs/first", "it must be a map"),
        ("{bundle: runs/first}", "{caller: true, noise: 0.1}", "noise needs action_ranges"),
        ("0.25, 1.0", "1.0, 0.25", "above the one before"),
        ("ramp: [0.05, 0.25, 1.0]", "actions: [a, a]", "once"),
        ("ramp: [0.05, 0.25, 1.0]", "action_ranges: {bid: [4, 0]}", r"\[lowest, highest\]"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, old, new, message):
    file = tmp_path / "deployment.yaml"
    file.write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=f"deployment.yaml.*{message}"):
        read_deployment(file)
