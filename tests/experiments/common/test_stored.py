import hashlib
import json
from dataclasses import replace

import pytest
from typing_extensions import TypedDict

from lightning_interventions.errors import InterventionError, NewerFormatError
from lightning_interventions.experiments.common.stored import JsonFormat


class Shape(TypedDict):
    scores: dict[str, float | None]


FORMAT = JsonFormat("scores.json", 2, Shape)
CONTENT = {"scores": {10: 0.5, 2: float("nan")}, "note": "写真"}


def read(tmp_path, text, form=FORMAT):
    (tmp_path / form.name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return form.read(tmp_path)


def test_the_checksum_is_the_documented_one_and_ignores_the_layout(tmp_path):
    content = read(tmp_path, FORMAT.encode(CONTENT))
    rest = {"format_version": 2, "scores": {"10": 0.5, "2": None}, "note": "写真"}
    assert content == rest | {"checksum": hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()}
    resaved = "\ufeff" + json.dumps(content, indent=7, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert read(tmp_path, resaved) == content


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("0.5", "0.9"),
        lambda text: text.replace("0.5", "0.9").replace('"format_version": 2', '"format_version": 1'),
        lambda text: text.replace('"checksum"', '"other"'),
        lambda text: text[:40],
        lambda _: "",
        lambda _: "[1]",
        lambda _: b"\xff\xfe\x00",
        lambda _: '{"format_version": true, "scores": {}}',
        lambda _: '{"format_version": 1, "scores": {"a": "high"}}',
        lambda _: '{"format_version": 1, "scores": {}, "x": ' + "[" * 300 + "]" * 300 + "}",
        lambda _: "[" * 100_000,
        lambda _: '{"format_version": ' + "9" * 5000 + "}",
    ],
)
def test_a_damaged_file_is_named_in_one_sentence(tmp_path, change):
    with pytest.raises(InterventionError, match=r"^\S+scores\.json (is damaged|was edited)[^\n]*$"):
        read(tmp_path, change(FORMAT.encode(CONTENT).decode()))


def test_earlier_versions_pass_through_each_migration_and_later_ones_are_refused(tmp_path):
    third = replace(FORMAT, version=3, migrations={2: lambda content: content | {"scores": {"a": content["score"]}}})
    assert read(tmp_path, '{"format_version": 1, "score": 0.25}', third)["scores"] == {"a": 0.25}
    with pytest.raises(NewerFormatError):
        read(tmp_path, third.encode(CONTENT))
