"""Prompts from files, the chat template, and where the texts may end up."""

import base64
import gzip
import json
import re

import language_models as lm
import pytest

import layerglass
from layerglass.runtimes.inputs.texts import Speller, read_prompts

TEMPLATE = "{% for message in messages %}w60 {{ message.content }} {% endfor %}{{ 'w61' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return lm.with_tokenizer(lm.causal(), tmp_path_factory.mktemp("hub"), TEMPLATE)


def test_each_prompt_of_a_file_is_decoded(cli, hub, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("w5 w6 w7\n\nw9\n")
    found = json.loads(cli("diff", hub, hub, "--prompts", file, "--json", "--with-texts").stdout)["generation"]
    assert (len(found["prompts"]), len(found["tokens"]), found["texts"]["prompt"]) == (2, 32, "w5 w6 w7")
    tokens, _ = lm.greedy(lm.causal(), 32, {"input_ids": [[5, 6, 7]]})
    assert "".join(found["texts"]["golden"]).split() == [f"w{token}" for token in tokens]


def test_the_chat_template_is_used_on_request_and_for_messages(cli, hub):
    def prompt(**options):
        return layerglass.diff(hub, hub, generate=1, **options).generation.texts.prompt

    assert (prompt(texts="w5 w6"), prompt(texts="w5 w6", chat=True)) == ("w5 w6", "w60 w5 w6 w61")
    turns = [{"role": "system", "content": "w4"}, {"role": "user", "content": "w5"}]
    assert prompt(texts=[turns]) == "w60 w4 w60 w5 w61"
    assert "Prompt   w60 w5 w61" in cli("diff", hub, hub, "--text", "w5", "--chat", "--generate", 2).stdout


def test_a_tokenizer_with_no_template_is_named(cli, tmp_path):
    hub = lm.with_tokenizer(lm.causal(), tmp_path)
    result = cli("diff", hub, hub, "--text", "w5", "--chat")
    assert (result.exit_code, "has no chat template" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["r.json", "r.txt", "r.html", "r.svg"])
def test_a_saved_report_holds_the_texts_only_on_request(hub, tmp_path, name):
    report = layerglass.diff(hub, hub, texts="w47 w13 w39", generate=4)
    assert "w47 w13 w39" in str(report)

    def words(source, **options):
        source.save(tmp_path / name, **options)
        content = (tmp_path / name).read_text(encoding="utf-8")
        if name == "r.html":
            content = gzip.decompress(base64.b64decode(re.search(r'id="answers">(.*?)<', content)[1])).decode()
        return set(re.findall(r"(?<!www.)\bw\d+\b", content))

    assert not words(report)
    if name != "r.svg":
        assert words(report, with_texts=True) >= {"w47", report.generation.texts.golden[0].strip()}
    report.save(tmp_path / "whole.json", with_texts=True)
    assert not words(layerglass.Report.load(tmp_path / "whole.json"))


def test_neither_json_nor_a_failed_assertion_gives_the_texts_away(cli, hub):
    assert "w47" not in cli("diff", hub, hub, "--text", "w47", "--generate", 2, "--json").stdout
    with pytest.raises(AssertionError, match="KL divergence") as failure:
        layerglass.assert_matches(hub, hub, texts="w47", generate=2, suspect_dtype="bfloat16", max_kl=0)
    assert "w47" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Grüße\nb c\n"),
        ("p.TXT", "\ufeffGrüße\r\n  \r\nb c"),
        ("p", "Grüße\rb c\r"),
        ("p.jsonl", '\ufeff{"Prompt": "Grüße"}\r\n\r\n"b c"\r\n'),
        ("p.JSON", '["Gr\\u00fc\\u00dfe",\n {"text": "b c", "id": 2}]'),
    ],
)
def test_prompts_are_read_however_the_file_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == ["Grüße", "b c"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", b"\n \n", "holds no prompt"),
        ("p.txt", "Grüße".encode("utf-16"), "not UTF-8"),
        ("p.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
        ("p.jsonl", b'"a"\n{"question": "b"}', "line 2 is not a prompt"),
        ("p.jsonl", b'"a"\n{', "line 2: not valid JSON"),
        ("p.json", b"[1]", "entry 1 is not a prompt"),
        ("p.csv", b"prompt\na", "not read from tables"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_before_the_models_load(cli, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    result = cli("diff", "hf:none", "hf:none", "--prompts", tmp_path / name)
    assert (result.exit_code, name in result.stderr, words in result.stderr) == (2, True, True)


def test_a_character_of_several_tokens_is_spelled_whole(tmp_path):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain).save_pretrained(tmp_path)
    pieces = Speller(str(tmp_path)).pieces([], [*plain.encode("天空很 é").ids, 999])
    assert pieces == ["", "", "天", "", "", "空", "", "", "很", " ", "", "é", " 999"]
