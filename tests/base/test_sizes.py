from fractions import Fraction

import numpy as np
import pytest

import superneurons
from superneurons._backends import host_memory
from superneurons._base.sizes import GIB, MIB, format_size, parse_size


def parse(size):
    return parse_size(size, "size", lambda: 10 * GIB)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *(
            (text, 6 * GIB)
            for text in ("6GiB", "6 gib", "6g", "6G", "6Gi", " 6\u00a0GiB\n", "6144MiB", "+6GiB")
        ),
        *(
            (size, 6 * 10**9)
            for size in ("6GB", "6 gb", "6e9", 6e9, 6 * 10**9, "6,000,000,000", "6_000_000_000")
        ),
        *((text, 3 * GIB // 2) for text in ("1.5GiB", "1,5 GiB", "1,50 GiB", "1.500 GiB", "15 %")),
        ("0,500 GiB", GIB // 2),
        (".5g", GIB // 2),
        ("1,024.5 MiB", GIB + MIB // 2),
        ("80%", 8 * GIB),
        ("100%", 10 * GIB),
        (np.int64(GIB), GIB),
    ],
)
def test_sizes_as_people_type_them(size, expected):
    assert parse(size) == expected


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        *((size, "empty") for size in ("", "  ")),
        *((size, "zero") for size in (0, "0", "0GiB", "0%")),
        *((size, "negative") for size in (-1, "-6GiB", "-5%")),
        *((size, "not a finite number") for size in (float("nan"), "NaN", float("inf"), "1e999")),
        ("120%", "more than all"),
        ("1,500 GiB", "ambiguous.*'1500 GiB' or '1.500 GiB'"),
        *((size, "no unit.*'8GiB'") for size in (8, "8", 8.0)),
        (8000, "no unit.*'8000MiB'"),
        (0.8, "no unit.*'80%'"),
        ("6 gigs", "unknown unit 'gigs'"),
        ("1e30", "too large"),
        *((size, "not a size") for size in ("GiB", "6 GiB please", "1.2.3g", "1,2,3g", "\x1b[2J")),
    ],
)
def test_bad_sizes_name_their_cause_at_once(size, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        superneurons.budget(size, device="cpu")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("name", ["size", "host_limit", "disk_limit"])
def test_numbers_beyond_any_float_are_explained_briefly(name):
    for size in (10**400, 10**5000, Fraction(10**5000, 3)):
        for sign, cause in ((1, "too large"), (-1, "negative")):
            with pytest.raises(ValueError, match=cause) as caught:
                superneurons.budget(device="cpu", **{name: sign * size})
            assert len(str(caught.value)) < 200


@pytest.mark.parametrize("size", [None, True, [6], b"6GiB"])
def test_other_types_are_rejected(size):
    with pytest.raises(TypeError, match="number of bytes or a string"):
        superneurons.budget(size, device="cpu")


@pytest.mark.parametrize("size_bytes", [5, 1025, MIB + 1, GIB - 1, GIB + 1, 7 * GIB + 12345])
def test_advice_can_be_pasted_back(size_bytes):
    assert size_bytes <= parse(format_size(size_bytes, round_up=True)) <= 2 * size_bytes


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/gone",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_auto_and_percentages_respect_a_container(tmp_path, monkeypatch, membership, folder, files):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / files[0]).write_text(f"{1000 * MIB}\n")
    (tmp_path / folder / files[1]).write_text(f"{700 * MIB}\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 5\n{files[2]} {100 * MIB}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")

    assert superneurons.budget("50%", device="cpu").report().budget_bytes == 500 * MIB
    spare_bytes = superneurons.budget(device="cpu").report().budget_bytes - host_memory.resident_bytes()
    assert 360 * MIB < spare_bytes < 400 * MIB
