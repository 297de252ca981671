"""What the nodes say is in a user's words."""

import re
from pathlib import Path

import pytest
from lorasafe.comfyui.nodes import NODE_CLASS_MAPPINGS
from lorasafe.fallbacks import Fallback, Reason
from lorasafe.report import Report, Speed

JARGON = re.compile(r"\b(leaf|leaves|host|trials?|regions?|twin)\b", re.IGNORECASE)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (Fallback(Reason.SLOWER), "since that is faster on this device (nothing needs doing)"),
        (
            Fallback(Reason.HOOK_ON, "img_mlp.1"),
            "since another node hooks into img_mlp.1 (the image is right, and bypassing",
        ),
        (Fallback(Reason.REPLACED_BY, "Linear4bit"), "since another node has put its own Linear4bit there"),
        (Fallback(Reason.REPLACED_FORWARD), "since another node has replaced the code"),
        (Fallback(Reason.FORMAT, "nvfp4"), "since our kernels do not read nvfp4 weights"),
        (
            Fallback(Reason.UNKNOWN_OPTION, "sparse"),
            "is given the option sparse, which we do not know (the image is right, and a newer",
        ),
        (Fallback(Reason.VARIANT, "head size 96"), "this variant of the model, with head size 96"),
        (Fallback(Reason.SELF_CHECK, "host leaf: error 1"), "send us the output of lorasafe doctor"),
        (Fallback(Reason.OFFLOADED), "since its weight is offloaded (the image is right)"),
    ],
)
def test_a_report_says_what_was_not_fused_why_and_what_to_do(reason, words):
    report = Report("rust", {"a"}, step_seconds=1, speed=Speed(1.2, 2, 2, 64))
    for groups, path in ((report.host_leaves, "b"), (report.host_leaves, "c"), (report.host_blocks, "d")):
        report.add_fallback(groups, reason, path)
    fused, block, layers = report.lines()
    assert fused == "1 layer fused" and block.startswith("1 block left to") and layers.startswith("2 layers left to")
    assert words in block and words in layers and not JARGON.search(f"{report.headline()} {report}")
    assert report.warnings() == (set() if reason.reason is Reason.SLOWER else {block})


def test_each_reason_that_rust_names_has_a_text_of_its_own():
    source = (Path(__file__).parents[2] / "rust/core/src/plan/fallback.rs").read_text(encoding="utf-8")
    names = {re.sub(r"\B(?=[A-Z])", "_", name).upper() for name in re.findall(r"^    (\w+),$", source, re.MULTILINE)}
    assert names and names <= {reason.name for reason in Reason}
    assert len(Reason) == len(Reason.__members__)  # Equal texts would make one reason an alias of another.


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_tooltips_use_no_word_of_ours(name):
    node = NODE_CLASS_MAPPINGS[name]
    inputs = {**node.INPUT_TYPES()["required"], **node.INPUT_TYPES().get("optional", {})}
    texts = [node.DESCRIPTION, *getattr(node, "OUTPUT_TOOLTIPS", ()), *(spec[1]["tooltip"] for spec in inputs.values())]
    assert not [text for text in texts if JARGON.search(text) or "`" in text]
