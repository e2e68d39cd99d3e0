import dataclasses
import logging
import random
import string
import sys
import time
from collections import deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from ckptmgr.engine.sanitize import is_omitted, sanitize
from ckptmgr.log import log
from ckptmgr.redact import SECRET, recorded_command, redact_command, redact_data, redact_text
from ckptmgr.secrecy import is_secret_name

RANDOM = "q7Xw2LmZ9aKd4RtB8nVc1YhP"


def is_secret(name, value):
    """Whether the value is a secret, or has one in it. `name` may be a path, as in `config.credentials.user`."""
    for key in reversed(name.split(".")):
        value = {key: value}
    return SECRET in repr(sanitize(value))


@pytest.mark.parametrize(
    "name",
    [
        *("--hf-token", "token", "wandbApiKey", "AWS_SECRET_ACCESS_KEY", "db.password", "gemini_key", "db_pass"),
        *("api_keys", "PGPASSWORD", "GITHUB_PAT", "secretkey", "authtoken", "clientsecret", "bot_token", "API_KEY_2"),
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["--max-tokens", "pad_token", "tokenizer", "sort_key", "author", "keypoints"])
def test_ordinary_names(name):
    assert not is_secret_name(name)


SECRETS = [
    ("mistral_key", RANDOM),
    ("key", "0f8fad5b-d9cb-469f-a165-70867728950e"),
    ("datadogkey", "9e107d9d372bb6826bd81d3542a419d6"),
    ("mail_pass", "Tr0ub4dor&3"),
    ("password", 739145),
    ("SECRET_KEY_BASE", RANDOM),
    ("acme_key", "correct-horse-battery"),
    ("client", f"gsk_{RANDOM}"),
    ("session", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl"),
    ("pem", "-----BEGIN RSA PRIVATE KEY-----\nMIIEow\n-----END RSA PRIVATE KEY-----"),
    ("report_to", "https://9e107d9d372bb6826bd81d3542a419d6@o1.ingest.example.invalid/5"),
    ("header", "X-Api-Key: abc"),
    ("header", "Authorization: Basic bWU6eW91"),
    ("before", f"huggingface-cli login --token {RANDOM}"),
    ("db", "Server=h;Uid=me;Pwd=abc"),
    ("token", "${oc.env:TOKEN,abc}"),
    ("hub", "${oc.env:HF_TOKEN,abc}"),
]
ORDINARY = [
    *(("key", value) for value in ("image", "pixel_values", "val/mAP50-95", "encoder.layer4.2.conv3", "imagenet1k")),
    ("monitor_key", "metrics/mAP50-95(B)"),
    ("cache_key", "9e107d9d372bb6826bd81d3542a419d6"),
    ("first_stage_key", "jpg"),
    ("key", "top-5-accuracy"),
    ("first_pass", "beam-search-5"),
    ("secret_name", "Prod-DB-2024"),
    ("ignore_keys", "past_key_values"),
    ("forward_pass", "teacher_forced"),
    ("pad_token", "<|endoftext|>"),
    ("eos_token", "</s>"),
    ("think_token", "<think>"),
    ("instance_token", "sks"),
    ("max_tokens", 4096),
    ("use_auth_token", "true"),
    ("token", "${oc.env:TOKEN}"),
    ("_target_", "transformers.Wav2Vec2ConformerForXVector"),
    ("name", "timm_StableDiffusionXLImg2ImgPipeline"),
    ("revision", "9e107d9d372bb6826bd81d3542a419d69e107d9d"),
    ("root", f"/content/drive/id_{RANDOM}/images"),
    ("repo", "https://someone@example.invalid/r.git"),
    ("repo", "ssh://git@example.invalid/r.git"),
    ("url", "http://127.0.0.1:8080/models/vit@main"),
    ("prompt", "Bearer of bad news: the key is lost"),
]


@pytest.mark.parametrize(("name", "value"), SECRETS)
def test_a_secret_is_known_by_its_name_or_its_form(name, value):
    assert is_secret(name, value)
    for hide in (sanitize, redact_data):
        assert SECRET in (hidden := hide({"outer": [{name: value}]}))["outer"][0][name] and hide(hidden) == hidden


@pytest.mark.parametrize(("name", "value"), ORDINARY)
def test_ordinary_values_stay(name, value):
    assert not is_secret(name, value)
    assert sanitize({name: value}) == redact_data({name: value}) == {name: value}
    assert redact_command(command := [f"--{name}", str(value), f"{name}={value}"]) == command


def test_the_number_of_a_token_is_no_secret():
    assert sanitize({"newline_token": 50118, "auth": {"timeout": 5000}}) == {
        "newline_token": 50118,
        "auth": {"timeout": 5000},
    }


def test_what_is_part_of_a_secret_is_one():
    assert is_secret("config.credentials.user", "me") and is_secret("config.headers", ["Authorization: Bearer abc"])
    assert is_secret("config.ssh_key", b"abc") and not is_secret("config.data.user", "me")


def test_random_keys_are_seldom_missed():
    draw = random.Random(0)
    keys = ["".join(draw.choices(string.ascii_letters + string.digits, k=40)) for _ in range(1000)]
    assert all(is_secret("unheard_of_key", key) for key in keys)
    assert sum(is_secret("anything", f"new_{key}") for key in keys) > 980


@pytest.mark.parametrize(
    "text",
    [
        "s3://me:hunter2@bucket/run",
        "s3://me:a/hunter2+b@bucket/run",
        "https://host/file?X-Amz-Signature=hunter2&part=1",
        'logger={"api_key": "hunter2"}',
        "failed with hf_" + "hunter2" * 5,
        "db:\n  password: hunter2\n  port: 5",
        "curl -H 'Authorization: Bearer hunter2' host",
    ],
)
def test_secrets_in_text(text):
    hidden = redact_text(text)
    assert "hunter2" not in hidden and SECRET in hidden and redact_text(hidden) == hidden


def test_a_command_keeps_all_else():
    command = ["train.py", "--hf-token", "a", "--password=b", "+auth.token=c", "--max-tokens", "5", "t=${oc.env:T}"]
    expected = ["train.py", "--hf-token", SECRET, f"--password={SECRET}", f"+auth.token={SECRET}", *command[5:]]
    assert redact_command(command) == expected


def test_a_secret_of_the_environment_is_one_wherever_it_turns_up(monkeypatch, caplog):
    @dataclasses.dataclass
    class Client:
        login: str

    assert sanitize({"login": "hunter2"}) == {"login": "hunter2"}
    monkeypatch.setenv("ACME_TOKEN", "hunter2")
    holders = [
        *("hunter2", "x-hunter2-y", b"hunter2", Path("/mnt/hunter2"), deque(["hunter2"]), np.array(["hunter2"])),
        *(Client("hunter2"), namedtuple("Pair", "a")("hunter2"), OmegaConf.create({"a": "hunter2"})),
    ]
    for holder in holders:
        assert "hunter2" not in repr(cleaned := sanitize(holder)) and is_omitted(cleaned), holder
    assert sanitize({"hunter2": 1}) == {SECRET: 1}
    with caplog.at_level(logging.INFO):
        log.info("Signing in as %s.", "hunter2")
    assert caplog.messages == [f"Signing in as {SECRET}."]


def test_places_and_common_words_in_the_environment_destroy_nothing(monkeypatch, tmp_path):
    variables = {"PWD": tmp_path, "GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "key.json", "OPENAI_API_KEY": "test"}
    for name, value in (variables | {"PGPASSWORD": "postgres", "SORT_KEY": "created_at"}).items():
        monkeypatch.setenv(name, str(value))
    config = {"a": str(tmp_path / "key.json"), "b": "test", "postgres": "postgres://h/postgres", "c": "created_at"}
    assert sanitize(config | {"d": tmp_path, "e": "postgres"}) == config | {"d": tmp_path, "e": SECRET}


def test_a_secret_under_one_name_is_one_under_every_other(monkeypatch):
    config = {"dump": "mysql -phunter2", "db": {"password": "hunter2", "port": 3306}}
    assert sanitize(config) == {"dump": f"mysql -p{SECRET}", "db": {"password": SECRET, "port": 3306}}
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", "open-sesame"])
    assert sanitize({"hub": "open-sesame"}) == {"hub": SECRET}


@pytest.mark.parametrize(
    ("argument", "recorded"),
    [
        ("hunter2", "<omitted: secret $ACME_TOKEN>"),
        ("--login=hunter2", "--login=<omitted: secret $ACME_TOKEN>"),
        ("Authorization: Bearer hunter2", "Authorization: Bearer <omitted: secret $ACME_TOKEN>"),
        ("https://me:hunter2@host/x", "https://me:<omitted: secret $ACME_TOKEN>@host/x"),
        ("db=postgres://me:sesame@host/x", "db=<omitted: secret $DATABASE_URL>"),
        ("--password=hunter2-and-more", f"--password={SECRET}"),
        ("--data=imagenet", "--data=imagenet"),
    ],
)
def test_a_record_names_the_variable_that_held_a_secret(monkeypatch, argument, recorded):
    for name, value in {
        "ACME_TOKEN": "hunter2",
        "DATABASE_URL": "postgres://me:sesame@host/x",
        "D": "imagenet",
    }.items():
        monkeypatch.setenv(name, value)
    assert recorded_command([argument]) == recorded_command([recorded]) == redact_command([recorded]) == [recorded]


@pytest.mark.parametrize(
    "unit", ["a=", "key=", "key:", "'a:", "://a:", "a_", "eyJ-", "--key ", "\n ", " ", "https://a"]
)
def test_long_text_takes_time_in_proportion(unit):
    start = time.process_time()
    redact_text(unit * 100_000)
    assert time.process_time() - start < 2
