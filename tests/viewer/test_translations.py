"""The server speaks English, and the page translates by the templates in web/src/shell/zh."""

import itertools
import json
import math
import re
import subprocess
from pathlib import Path

import pytest
from messages import plain, templates
from playwright.sync_api import expect
from viewed_files import stack

from layerglass.locating.verdict import Facts, decide
from layerglass.training.diagnoses.finding import KINDS

WEB = Path(__file__).parents[2] / "web"
CATALOG = {
    english: chinese
    for path in (WEB / "src/shell/zh").glob("*.json")
    for english, chinese in json.loads(path.read_text(encoding="utf-8")).items()
}
FIELD = re.compile(r"\{(n|phrase|\d?)\}")

# Chinese needs the whole sentence that these are part of. `SENTENCES` has an example for each.
PIECES = {
    *("and {} {}", "and {} more", "the library {}", "crashed on it", "did not finish in {} s", "{}s {} to {}"),
    *("In {}: {}", "there is no update in", "the {}", "the log", "the end", "The {}", "The output {}", ", and"),
    *("{} (limit {}%)", "{} (limit {})", "it keeps {} of {} {}", "could not be compared", "has no partner", "{}, but"),
    "The {}'s {} {}, and no later comparison covers its result. Pair it with --map, or leave it out with --ignore.",
    "that does not make the error harmless: check it against your own metric.",
    "in {}. That is the one place worth making smaller or faster.",
    *("{}: {}. The difference is spread over many layers.", "{}: {}. {} of the difference is in {}."),
    *("The second is {} times slower", "The second is {} times faster", "the phase {}", ", at {}", "{} makes {} in {}"),
}
NEVER_ON_THE_PAGE = {
    *("{} at step {}", "in {}", "The batch is in {}", "Try: {}", "The loss", "{} is not a {}"),
    "import {} as module; module._serve()",
}
SENTENCES = {
    "In step 2, rank 1: Rounding to int8 and float16 explains every call, but that does not make the error harmless: "
    "check it against your own metric.": "在第 2 步、rank 1：舍入到 int8 和 float16 可以解释每个调用，"
    "但这并不表示误差无害：请用你自己的指标检查。",
    "While decoding: the outputs differ by 1.5%. 2 faults.": "解码时：输出相差 1.5%。2 处故障。",
    "The output data is not fit for use: it keeps 3 of 1,000 first choices (limit 90%), and its KL divergence is 0.5 "
    "nats (limit 0.1). 2 more of the outputs fail too.": "输出 data 不可用：1,000 个首选项中只保持了 3 个（限值 90%），"
    "且其 KL 散度为 0.5 nats（限值 0.1）。另有 2 个输出也不合格。",
    "The gradient of fc.weight is not fit for use: its error is 20% (limit 15%).": "fc.weight 的梯度不可用："
    "其误差为 20%（限值 15%）。",
    "The golden's step has no partner, and no later comparison covers its result. Pair it with --map, or leave it out "
    "with --ignore.": "标杆侧的 step 没有对应项，且其后的比较都未覆盖它的结果。请用 --map 配对，或用 --ignore 忽略它。",
    "What was compared shows no fault, but there is no update in step 4. Choose with --step.": "已比较的部分没有故障，"
    "但第 4 步没有更新。请用 --step 选择。",
    "Rounding to bfloat16 explains every stage of 3 steps.": "舍入到 bfloat16 可以解释全部 3 步的每个阶段。",
    "1 fault. The runs first differ in step 3, at the stage optimizer.": "1 处故障。"
    "两次训练在第 3 步的“优化器”阶段出现分歧。",
    "The loss is nan: aten.log makes NaN in float32 from inputs in [-1, 2] in the backward pass, at a.py:3.": "损失为 "
    "nan: aten.log 产生了 NaN，类型为 float32，其输入范围为 [-1, 2]（在反向传播中），位于 a.py:3。",
    "95% of its units no longer give any output. The same holds for loss, data and 3 more.": "95% 的单元"
    "不再有任何输出。loss, data 及另外 3 个也是如此。",
    "The second is 2.00 times slower: 4 ms against 2 ms. 80% of the difference is in the phase 'data'.": "第二个"
    "的耗时是第一个的 2.00 倍：4 ms 对 2 ms。差异的 80% 来自“数据”阶段。",
    "fc (Linear) alone takes 50% of a step, most of all in mm. That is the one place worth making smaller or faster.": (
        "fc (Linear) 独占一步的 50%，主要在 mm 中。这是唯一值得缩小或加速的地方。"
    ),
    "my step 3/golden and data.onnx: truncated or not an ONNX model (the library crashed on it); copy or export it "
    "again": "my step 3/golden and data.onnx：文件不完整，或不是 ONNX 模型（该库在处理它时崩溃了）；请重新复制或导出",
    "a: it has no step 9; it holds steps 0 to 2 and rank 0": "a：它没有第 9 步；它包含第 0 至 2 步和 rank 0",
    "a: truncated or not Relay text (line 3: expected a value but found the end); copy or export it again": "a："
    "文件不完整，或不是 Relay 文本（第 3 行：应为一个值，但文件已结束）；请重新复制或导出",
    "a: No such file or directory; check the path": "a：文件或文件夹不存在；请检查路径",
    "a: no training log of a known format; check the path": "a：没有已知格式的训练日志；请检查路径",
    "A library's own words. They stay as they are.": "A library's own words. They stay as they are.",
}


@pytest.fixture(scope="module")
def translate(chromium):
    """The page's own function, in a browser whose language is Chinese."""
    command = [WEB / "node_modules/.bin/esbuild", WEB / "src/shell/messages.ts", "--bundle", "--global-name=messages"]
    script = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    page = chromium.new_page(locale="zh-CN")
    page.add_script_tag(content=script)
    yield lambda texts: dict(zip(texts, page.evaluate("(texts) => texts.map(messages.translated)", texts), strict=True))
    page.close()


def test_every_message_in_the_source_has_its_chinese():
    found, known = templates(), set(map(plain, CATALOG))
    missing = {
        template: place for template, place in found.items() if template not in known | PIECES | NEVER_ON_THE_PAGE
    }
    assert not missing, f"add these to web/src/shell/zh:\n{json.dumps(missing, indent=1)}"
    assert {title for title, _ in KINDS.values()} <= known
    assert found.keys() >= PIECES | NEVER_ON_THE_PAGE


def test_a_translation_keeps_each_field_and_those_at_the_ends_stay_there():
    for english, chinese in CATALOG.items():
        kinds, in_order = FIELD.findall(english), itertools.count()
        places = [int(place or next(in_order)) for place in FIELD.findall(chinese)]
        assert sorted(places) == list(range(len(kinds))), english
        # Such a field also takes in the sentences beside its own.
        if english.startswith(("{}", "{phrase}")):
            assert chinese.startswith("{") and places[0] == 0, english
        if english.endswith(("{}", "{phrase}")):
            assert chinese.endswith("}") and places[-1] == len(kinds) - 1, english


def test_no_template_is_hidden_by_another(translate):
    phrases = json.loads((WEB / "src/shell/zh/phrases.json").read_text(encoding="utf-8"))
    sentences = CATALOG.keys() - phrases.keys()
    filled = {FIELD.sub("7", english.replace(".{}", ". {}")): FIELD.sub("7", CATALOG[english]) for english in sentences}
    found = translate(list(filled))
    assert [text for english, text in found.items() if {*text, " "} != {*filled[english], " "}] == []


def test_sentences_are_put_together_and_names_stay(translate):
    assert translate(list(SENTENCES)) == SENTENCES


def test_every_headline_of_a_verdict_is_all_chinese(translate):
    choices = {
        "error": [None, 0, 1e-3, 0.5, math.inf],
        "difference": ["The outputs differ by 1.2%.", "The largest difference is 3.0e-04."],
        "unit": ["step", "call"],
        "faults": [0, 1, 2],
        "low_precisions": [(), ("int8", "float16")],
        "most_rounding": [0.1, math.inf],
        "shortfall": [None, "The output error is not within 0.01."],
        **dict.fromkeys(["has_ignored_faults", "has_tolerance", "only_compiled_differs"], (False, True)),
        **dict.fromkeys(["rest_is_verified", "outputs_are_fit"], (False, True)),
    }
    cases = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    found = translate(list({decide(Facts(**case))[1] for case in cases}))
    assert [chinese for chinese in found.values() if re.search(r"\b[A-Za-z]{2,}\b|[.,:;]( |$)", chinese)] == []


def test_the_headline_and_a_refusal_follow_the_language(show, page, vis):
    stack(model := vis.with_name("cut.onnx"))
    model.write_bytes(model.read_bytes()[:999])
    page.expected_errors.append("400")
    show(vis.parent, at="#file=compare.vis").button("中文").click()
    expect(page.get_by_role("region", name="结论")).to_contain_text("1 处故障。")
    page.get_by_label("文件", exact=True).select_option("cut.onnx")
    expect(page.get_by_role("alert")).to_contain_text("cut.onnx：文件不完整")
    page.get_by_role("button", name="EN").click()
    expect(page.get_by_role("alert")).to_contain_text("cut.onnx: truncated")
