"""A slot's block weights as people type them."""

import pytest
from lorasafe.comfyui.lora import block_weights

FLUX = [
    "img_in.weight",
    *(f"double_blocks.{n}.{leaf}.weight" for n in range(2) for leaf in ("img_attn.qkv", "img_mlp.0")),
    "single_blocks.0.linear1.weight",
    "final_layer.linear.weight",
]
LTX = [f"transformer_blocks.0.{leaf}.to_q.weight" for leaf in ("attn1", "audio_attn1", "video_to_audio_attn")]
LTX += ["audio_proj_out.weight", "transformer_blocks.1.adaLN.weight"]
ENCODERS = ["clip_l.transformer.weight", "t5xxl.transformer.weight"]


def multipliers(text, names):
    return [block_weights.multiplier(block_weights.read(text, names).model, name) for name in names]


@pytest.mark.parametrize(
    "text",
    [
        "double_blocks.0-1=0.5, single_blocks=0",
        "double_blocks.0-1=0,5, single_blocks=0",
        "double_blocks.0-1=0,5,single_blocks=0,0",
        "single_blocks=0,double_blocks=5e-1",
        "double_blocks.0 - 1 = .5; single_blocks=0",
        "\ufeffDouble_Blocks.0\u20131:\u00a00,5\r\n\r\nsingle_blocks:\t0;\r\n",
        "double_blocks\uff1d\uff10.\uff15\uff0csingle_blocks=0",
        '{"diffusion_model.double_blocks": 0.5, "single_blocks": 0}',
        "double*=0.5 *linear1=0",
        "1,0.5,0.5,0",
        "0.5 0.5 0",
        "1; 0,5; 0,5; 0",
        "0,5, 0,5, 0",
        "MIDD0.5:1,0.5,0.5,0",
        "[1, 0.5, 0.5, 0]",
    ],
)
def test_spellings_of_one_setting(text):
    assert multipliers(text, FLUX) == [1, 0.5, 0.5, 0.5, 0.5, 0, 1]


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("*audio*=0", LTX, [1, 0, 0, 0, 1]),
        ("transformer_blocks.*audio*=0", LTX, [1, 0, 0, 1, 1]),
        ("audio*=0", LTX, [1, 1, 1, 0, 1]),
        ("*adaLN*=-1,5", LTX, [1, 1, 1, 1, -1.5]),
        ("*.0=0", FLUX, [1, 0, 0, 1, 1, 0, 1]),  # It does not reach `img_mlp.0`.
        ("double_blocks: 0", FLUX, [1, 0, 0, 0, 0, 1, 1]),
        ("2,3", LTX, [2, 2, 2, 1, 3]),
    ],
)
def test_wildcards(text, names, expected):
    assert multipliers(text, names) == expected


@pytest.mark.parametrize(
    ("text", "model", "encoders"),
    [("2,3,4,5", [2, 3, 3, 4, 4, 5, 2], [2, 2]), ("2,3,4,5,6,7,8", [4, 5, 5, 6, 6, 7, 8], [2, 3])],
)
def test_a_list_starts_with_the_text_encoders(text, model, encoders):
    assert multipliers(text, FLUX) == model
    assert [block_weights.multiplier(block_weights.read(text, FLUX).text, name) for name in ENCODERS] == encoders


def test_sdxls_lists_of_12_and_20():
    attending = ["input_blocks.4", "input_blocks.5", "input_blocks.7", "input_blocks.8", "middle_block"]
    attending += [f"output_blocks.{n}" for n in range(6)]
    blocks = [*(f"input_blocks.{n}" for n in range(9)), "middle_block", *(f"output_blocks.{n}" for n in range(9))]
    names = [f"{block}.1.{'transformer_blocks.0' if block in attending else 'conv'}.weight" for block in blocks]
    assert multipliers(",".join(map(str, range(20))), names) == list(range(1, 20))
    short = [attending.index(block) + 1 if block in attending else 0 for block in blocks]
    assert multipliers(",".join(map(str, range(12))), names) == short


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,1", "a list of 2 numbers, and this model takes 3 or 4 or 7"),
        ("1, 0,5, 1", "may be decimal or not"),
        ("1,1,1,500", "500 is not a number from -100 to 100"),
        ("double_blocks", "'double_blocks' is not a module path, = and a number"),
        ("double_blocks=0,5,5", "'5' is not a module path"),
        ("double_blocks=50%", "is not a module path"),
        ("*audio*=0", "matches nothing"),
        ("double_blocks=1," * 1001, "over 1000 entries"),
        ("1" * 100_001, "over 100000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_gives_an_example_in_the_models_names(text, cause):
    with pytest.raises(ValueError, match=rf"{cause}.* For example: double_blocks\.0-1=0\.5, single_blocks\.0-0=0\.5\."):
        block_weights.read(text, FLUX)
