import json
import subprocess
import time

import pytest

from layerglass.training.masking import masked_command, plain
from layerglass.training.secret_texts import masked_text

SECRET = "Zq7madeup"
GENERATED = "3f9a1c77b20d4e6f8a5b"


@pytest.mark.parametrize(
    "config",
    [
        {"wandb": {"key": SECRET}},
        {"wandb": {"settings": {"key": "madeup"}}},
        {"keys": {"openai": "madeup"}},
        {"acme": {"key": SECRET}, "obs": {"ak": SECRET, "sk": SECRET}},
        {"acme_key": SECRET, "azure_key": "madeup", "mysql_pass": "madeup", "vault_pass": SECRET, "PGPASSWORD": SECRET},
        {"api_tokens": [SECRET], "HF_TOKEN_READ": SECRET, "db": {"pw": "madeup"}},
        {"key": {"value": SECRET}},
        {"env": [{"name": "WANDB_API_KEY", "value": SECRET}, {"Key": "db_password", "Value": SECRET}]},
        {"stack": [{"ParameterKey": "DbPassword", "ParameterValue": SECRET}]},
        {"env": [("HF_TOKEN", SECRET), [b"authorization", SECRET.encode()], f"DB_PASS=a {SECRET}"]},
        {"arguments": ["--epochs", 3, "--password", SECRET, "--api-keys", SECRET, SECRET]},
        {"overrides": ["SOLVER.LR", 0.1, "HUB.TOKEN", SECRET, "+logger.wandb.key=madeup"]},
        {"arguments": ["curl", "-u", f"me:{SECRET}", "-H", f"X-Api-Key: {SECRET}"]},
        {"arguments": ["--extra", '{"wandb": {"key": "madeup"}}', '--more={"azure": {"key": "madeup"}}']},
        {"headers": {"X-Custom": f"Token {SECRET}", "Ocp-Apim-Subscription-Key": SECRET}},
        {f"https://me:{SECRET}@example.com/data": 0.5},
    ],
)
def test_a_secret_is_masked_however_it_is_named(config):
    masked = plain(config)
    assert "madeup" not in json.dumps(masked)
    assert plain(masked) == masked


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Authorization: Basic {}", "Authorization: ***"),
        ('Authorization: Digest user="me", response="{}"', None),
        ("curl -H 'Cookie: a=1; session={}' --fail", "curl -H 'Cookie: ***' --fail"),
        ("postgres://user:pa/{}@host/db", "postgres://user:***@host/db"),
        ("postgres://user:12/p@s#?:{}@host/db", "postgres://user:***@host/db"),
        ("postgres://first.last:12/{}@host/db", "postgres://first.last:***@host/db"),
        ("https://first.last:12/{}@example.com", "https://first.last:***@example.com"),
        ("postgres://first.last:12/{}@host?sslmode=require", "postgres://first.last:***@host?sslmode=require"),
        ("http://a.b:12?{}@host", "http://a.b:***@host"),
        ("postgres://user:two {}@host/db", "postgres://user:***@host/db"),
        ("redis://:{}@host:6379", "redis://:***@host:6379"),
        ("smtp://me@example.com:{}@mail.example.com", "smtp://me@example.com:***@mail.example.com"),
        ("git+https://me:{}@example.com/a/b@main", "git+https://me:***@example.com/a/b@main"),
        ("https://{}@example.com/a.git", "https://***@example.com/a.git"),
        ("me:{}@tcp(host)/db", "me:***@tcp(host)/db"),
        ("https://example.com/?key={}&page=2", "https://example.com/?key=***&page=2"),
        ("https://example.com/?a=1&X-Amz-Signature={}", "https://example.com/?a=1&X-Amz-Signature=***"),
        ("Server=a;Password=x,y){};Port=1", "Server=a;Password=***;Port=1"),
        ("Settings(password='a \\' {}', lr=0.1)", "Settings(password='***', lr=0.1)"),
        ("no entry in [{{'name': 'HF_TOKEN', 'value': '{}'}}]", "no entry in [{'name': 'HF_TOKEN', 'value': '***'}]"),
        ("bad api_keys=['a', '{}'] given", "bad api_keys=*** given"),
        ("db:\n  password: two {}\n  port: 1", "db:\n  password: ***\n  port: 1"),
    ],
)
def test_a_secret_in_a_text_is_masked_and_the_rest_stays(text, masked):
    found = masked_text(text.format(SECRET))
    assert "madeup" not in found
    assert masked in (None, found)
    assert masked_text(found) == found


def test_the_command_in_an_error_is_masked():
    error = subprocess.CalledProcessError(1, ["upload", "--password", SECRET, "login", GENERATED, "--retries", "3"])
    assert "['upload', '--password', '***', 'login', '***', '--retries', '3']" in masked_text(str(error))


def test_settings_that_only_sound_like_secrets_stay():
    config = {
        "max_tokens": 512,
        "total_tokens": "10B",
        "mistral_tokens": 4096,
        "tokenizer": "bpe",
        "pad_token_id": 0,
        "eos_token": "END",
        "user_token": "<|user|>",
        "additional_special_tokens": ["<a>", "sep1"],
        "num_key_value_heads": 8,
        "sort_key": "Length2",
        "d_key": 64,
        "obs_key": "pixels",
        "vocab": {"pad": {"token": "PAD"}},
        "reward_key": "val/reward_mean",
        "wandb": {"project": "digits", "sort_key": "loss"},
        "metric": {"key": "F1"},
        "forward_pass": "fused",
        "use_auth_token": True,
        "hub_token": None,
        "target_modules": ["query", "key", "fc1", "value"],
        "columns": ["token", "label"],
        "no_decay": ["cls_token", "pos_embed"],
        "env": [{"key": "OMP_NUM_THREADS", "value": "4"}],
        "headers": {"Accept": "application/json"},
        "note": "Basic ResNet50; the token budget ran out",
        "commit": GENERATED,
        "json": '{"lr":0.1}',
        "places": [
            "hf://datasets/me/digits@main",
            "https://example.com:8080/a?sort_key=name&max_tokens=5",
            "docker://registry:5000/image@sha256:abc",
            "ssh://git@example.com/a.git",
            "git@example.com:a/b.git",
        ],
    }
    assert plain(config) == config
    command = ["python", "-u", "a.py", "--max_tokens", "5", "--use_auth_token", "--sort_key=len", "--d_key", "64"]
    assert masked_command(command) == command


@pytest.mark.parametrize("piece", ["a", "a:", "://a:@", "key='", " ", "token ", "key=["])
def test_a_long_text_is_masked_quickly(piece):
    started = time.process_time()
    masked_text(piece * 20_000)
    assert time.process_time() - started < 3
