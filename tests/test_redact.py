import pytest

from ckptmgr.redact import SECRET, is_secret_name, redact_command, redact_text


@pytest.mark.parametrize(
    "name",
    ["--hf-token", "token", "wandbApiKey", "AWS_SECRET_ACCESS_KEY", "db.password", "gemini_key", "db_pass", "api_keys"],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["--max-tokens", "pad_token", "tokenizer", "sort_key", "author", "keypoints"])
def test_ordinary_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    "text",
    [
        "s3://me:hunter2@bucket/run",
        "https://host/file?X-Amz-Signature=hunter2&part=1",
        'logger={"api_key": "hunter2"}',
        "failed with hf_" + "hunter2" * 5,
    ],
)
def test_secrets_in_text(text):
    assert "hunter2" not in redact_text(text) and SECRET in redact_text(text)


def test_a_command_keeps_all_else():
    command = ["train.py", "--hf-token", "a", "--password=b", "+auth.token=c", "--max-tokens", "5", "t=${oc.env:T}"]
    expected = ["train.py", "--hf-token", SECRET, f"--password={SECRET}", f"+auth.token={SECRET}", *command[5:]]
    assert redact_command(command) == expected
