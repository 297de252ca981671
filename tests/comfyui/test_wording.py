"""What the nodes say is in a user's words."""

import re

import pytest
from lorasafe.comfyui.nodes import NODE_CLASS_MAPPINGS
from lorasafe.reasons import WON
from lorasafe.report import Report, Speed

JARGON = re.compile(r"\b(leaf|leaves|host|trials?|regions?|twin)\b", re.IGNORECASE)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (WON, "since that is faster on this device (nothing needs doing)"),
        ("forward hook on img_mlp.1", "since another node hooks into img_mlp.1 (the image is right, and bypassing"),
        ("replaced by Linear4bit", "since another node has put its own Linear4bit there"),
        ("replaced forward", "since another node has replaced the code"),
        ("nvfp4 weights", "since our kernels do not read nvfp4 weights"),
        ("unknown option sparse", "is given the option sparse, which we do not know (the image is right, and a newer"),
        ("head size 96", "this variant of the model, with head size 96"),
        ("the GPU failed its self-check (host leaf: error 1)", "send us the output of lorasafe doctor"),
        ("its weight is offloaded", "since its weight is offloaded (the image is right)"),
    ],
)
def test_a_report_says_what_was_not_fused_why_and_what_to_do(reason, words):
    report = Report("rust", {"a"}, {reason: {"b", "c"}}, {reason: {"d"}}, step_seconds=1, speed=Speed(1.2, 2, 2, 64))
    fused, block, layers = report.lines()
    assert fused == "1 layer fused" and block.startswith("1 block left to") and layers.startswith("2 layers left to")
    assert words in block and words in layers and not JARGON.search(f"{report.headline()} {report}")
    assert report.warnings() == (set() if reason == WON else {block})


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_tooltips_use_no_word_of_ours(name):
    node = NODE_CLASS_MAPPINGS[name]
    inputs = {**node.INPUT_TYPES()["required"], **node.INPUT_TYPES().get("optional", {})}
    texts = [node.DESCRIPTION, *getattr(node, "OUTPUT_TOOLTIPS", ()), *(spec[1]["tooltip"] for spec in inputs.values())]
    assert not [text for text in texts if JARGON.search(text) or "`" in text]
