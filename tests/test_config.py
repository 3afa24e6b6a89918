import codecs
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymill import InputError
from raymill.api.loading import load_recipe
from raymill.config.loading import read_values, to_yaml

CLEAN = "recipe: multipack\noutput: runs/é\ndata:\n  path: corpus\ntrain:\n  lr: 2e-5\nscale:\n"


def load(tmp_path, content=CLEAN, *overrides):
    (file := tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(file, overrides).config


def test_defaults_paths_and_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(
        tmp_path, CLEAN, "model.lora.r=4", "data.locales=[en_us, no]", "generate.prompt=a: b #1", "train.clip=1"
    )
    assert (config.output, config.train.lr, config.train.clip) == (f"{tmp_path}/runs/é", 2e-5, 1)
    assert (config.model.name, config.data.max_length, config.train.batch_size) == ("Qwen/Qwen3-0.6B", 1536, 1)
    assert (config.model.lora.r, config.data.locales, config.generate.prompt) == (4, ["en_us", "no"], "a: b #1")
    assert load(tmp_path, to_yaml(config.model_dump(mode="json"))) == config


@pytest.mark.parametrize(
    "content",
    [codecs.BOM_UTF8 + CLEAN.encode(), CLEAN.replace("\n", "\r\n\r\n"), CLEAN.strip(), CLEAN.encode("utf-16")],
    ids=["bom", "crlf", "no last newline", "utf-16"],
)
def test_a_file_as_people_save_it(content, tmp_path):
    assert load(tmp_path, content) == load(tmp_path)


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.epoch=1", "train.epoch: unknown key; did you mean train.epochs"),
        ("train.learning_rate=1", "did you mean train.lr"),
        ("batch_size=1", "did you mean train.batch_size"),
        ("train.lr=-1", "train.lr: should be greater than 0"),
        ("train.lr=.nan", "train.lr: "),
        ("train.epochs=true", "train.epochs: cannot be true or false"),
        ("recipe=multipak", "did you mean multipack"),
        ("scale.workers=2", r"scale.workers \(2\) is more than train.batch_size \(1\)"),
        ("output=s3://key:secret@bucket/run", "^output: a URI must not hold a password[^@]*$"),
        ("output=s3://bucket/run?region=eu", "cannot have options"),
        ("train", "is not key=value"),
    ],
)
def test_a_bad_key_is_named(override, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, CLEAN, override)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 28))


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN + "output: again\n", "line 8: .*duplicate key"),
        (CLEAN + "\tseed: 1", "line 8"),
        ("recipe: !!python/object/apply:print [ran]", "line 1"),
        ("a: " + "[" * 5000, "nested"),
        (ALIASES, "more than 100,000 values"),
        ("#" * 300_000, "a config may have"),
        ("", "should hold"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused_at_once(content, message, tmp_path):
    began = time.process_time()
    with pytest.raises(InputError, match=f"config.yaml: .*{message}"):
        load(tmp_path, content)
    assert time.process_time() - began < 10


@given(st.text("ab:-[]{},&*!|>'\"#%@ \n.1e?<=", max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "fuzzed.yaml").write_text(text)
    for arguments in ([file], [{}, [f"key={text}"]]):
        try:
            assert isinstance(read_values(*arguments), dict)
        except InputError as error:
            assert str(error)


@pytest.mark.parametrize("name", ["007", "2027_01_04", "2027-01-04", "12"])
def test_a_path_of_digits_stays_as_typed(name, tmp_path):
    config = load(tmp_path, CLEAN.replace("corpus", name), f"output={name}", "train.max_steps=10_000")
    assert config.output == config.data.path and config.output.endswith(f"/{name}")
    assert config.train.max_steps == 10_000
