import json
from urllib.parse import quote_plus

import pytest

from lightning_interventions.redaction import note_from_environment, note_variables, redact, redact_override


def callback(**arguments):
    return {"callbacks": {"mine": {"_target_": "my.Callback", **arguments}}}


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:pw@host:8/a.tar", "https://***@host:8/a.tar"),
        ("https://p@ss:w/rd?@host/a", "https://***@host/a"),
        ("https://tok@host/a?sig=x%3D&v=2", "https://***@host/a?sig=***&v=***"),
        ("ftp://host/a?bare", "ftp://host/a?***"),
        ("https://host:8080/@ann/a", "https://host:8080/@ann/a"),
    ],
)
def test_a_url_in_a_message(url, shown):
    assert redact(f"Cannot read {url}: timed out.") == f"Cannot read {shown}: timed out."


@pytest.mark.parametrize(
    "arguments",
    [
        {"apiKey": "qq"},
        {"password": 1199},
        {"headers": {"Authorization": "Bearer qq"}},
        {"credentials": ["ann", "qq"]},
        {"token": "qq"},
        {"neptune_token": "qq-0123456789"},
        {"tracking_uri": "https://host/hooks/qq"},
    ],
)
def test_an_objects_credential_is_hidden_once_and_for_all(arguments):
    hidden = redact(callback(**arguments))
    assert "qq" not in json.dumps(hidden) and "1199" not in json.dumps(hidden)
    assert redact(hidden) == hidden


def test_settings_are_kept():
    config = callback(batch_key="image", pad_token="<pad>", passes=3, monitor="train/loss") | {"method": "keyed"}
    config["callbacks"]["webhook"] = {"_target_": "my.secret.Hook", "every": 5}
    assert redact(config) == config


def test_a_hidden_value_that_may_be_a_setting_still_tells_runs_apart_and_a_new_key_does_not():
    for value in ("erk", "global"):
        note_from_environment("allocation", value)
    assert redact(callback(allocation="erk")) != redact(callback(allocation="global"))
    assert redact(callback(key="image")) != redact(callback(key="label"))
    assert redact(callback(api_key="before-123")) == redact(callback(api_key="after-4567"))


def test_a_variable_that_is_named_as_a_credential_is_hidden_wherever_it_is_used():
    note_variables({"HF_TOKEN": "hf_0a1b2c3d", "PWD": "/tmp/run-20240101", "DATASET": "birds-2024"})
    assert redact({"root": "/tmp/run-20240101/birds-2024/hf_0a1b2c3d"}) == {"root": "/tmp/run-20240101/birds-2024/***"}


def test_a_credential_that_was_met_is_hidden_in_later_messages_but_changes_no_ordinary_key():
    redact(callback(password="digits", api_key="zz-98765432"))
    assert redact("401 for zz-98765432 and digits") == "401 for *** and ***"
    assert redact({"data": {"name": "digits"}}) == {"data": {"name": "digits"}}


@pytest.mark.parametrize(
    "override",
    ["+logger.x.api_key=qq", "+logger.x={project:a,password:'qq", "--token=qq", "data.url=https://host/t/qq/a.tar"],
)
def test_an_override(override):
    assert "qq" not in redact_override(override) and redact_override(override).startswith(override.partition("=")[0])


@pytest.mark.parametrize(
    "key", ["zq7-garnet-1\n", " zq7-garnet-2\r\n", "zq7 garnet/é\\3+", "zq7-top-line\n4-garnet-line"]
)
@pytest.mark.parametrize(
    "spell", [str.strip, repr, json.dumps, quote_plus, lambda key: repr(key.encode()), lambda key: key.split("\n")[0]]
)
def test_a_key_is_hidden_however_a_message_spells_it(key, spell):
    note_variables({"BOARD_API_KEY": key})
    shown = redact(f"Refused: {spell(key)}")
    assert "garnet" not in shown and "zq7" not in shown and shown.startswith("Refused: ")


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("host=db password=opal;1 port=5", "host=db password=*** port=5"),
        ("host=db password = 'opal 2' port=5", "host=db password = '***' port=5"),
        ("Server=db;Pwd={opal;x=3};User Id=ann", "Server=db;Pwd=***;User Id=ann"),
        ("Name=lab;AccountKey=b3BhbG9wYWw0==;Port=5", "Name=lab;AccountKey=***;Port=5"),
        ('{"user": "ann", "password": "opal5"}', '{"user": "ann", "password": "***"}'),
        ("Authorization: Bearer opal6", "Authorization: ***"),
        ("pad_token=0 lr=0.1, note: ${secret:name}", "pad_token=0 lr=0.1, note: ${secret:name}"),
    ],
)
def test_a_credential_within_an_argument(text, stored):
    config = redact({"logger": {"mine": {"_target_": "my.Logger", "connection": text}}})
    assert config["logger"]["mine"]["connection"] == stored and redact(config) == config
