"""What a LoRA's header and the files beside it say: its scale, its base model and its trigger words."""

import json
import os
import struct
import sys
import threading

import pytest
import torch
from lora_cases import CASES, PROJ, Case
from lorasafe.cli import main
from lorasafe.lora import Lora, describe

PLAIN, CONFIG = CASES["no_prefix"].tensors, '{"r": 4, "lora_alpha": 16}'
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs links, and file names of any bytes")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "style.safetensors"


@pytest.mark.parametrize(
    ("metadata", "alpha", "scale", "said"),
    [
        ({"alpha": "1"}, None, 0.25, "from alpha in the header"),
        ({"lora_alpha": " 8.0", "lora_rank": "4"}, None, 2, "from alpha in the header"),
        ({"alpha": "1"}, 2, 0.5, "(from alpha)"),
        ({"alpha": "1", "lora_adapter_metadata": CONFIG}, None, 4, "from PEFT's configuration"),
        ({"alpha": "nan"}, None, 1, "`alpha` is not a number"),
        ({"alpha": "1", "lora_alpha": "2"}, None, 1, "neither was applied"),
        ({"ss_network_alpha": "2"}, None, 1, "`ss_network_alpha` of 2 was not applied"),
        ({"lora_scale": "0.5"}, None, 1, "`lora_scale` of 0.5 was not applied"),
        ({"alpha": "1"}, 2, 0.5, "its header's alpha of 1 was not applied"),
        ({"lora_alpha": "8", "use_rslora": "True"}, None, 4, "from alpha in the header"),
        ({"alpha": "6", "rank": "12"}, None, 0.5, "has rank 4, but the file states rank 12 and alpha 6"),
    ],
)
def test_alpha_in_the_header(metadata, alpha, scale, said, path):
    tensors = PLAIN | ({f"{PROJ}.alpha": torch.tensor(alpha)} if alpha else {})
    file = Lora(Case(tensors=tensors, metadata=metadata).save(path))
    assert file.layers[0].scale == scale and said in repr(file)


@pytest.mark.parametrize(
    ("config", "alpha", "scale", "warning"),
    [
        ({"r": 12, "lora_alpha": 6}, None, 0.5, "has rank 4, but the file states rank 12"),
        ({"r": 16, "lora_alpha": 8, "use_rslora": True}, None, 2, "has rank 4, but the file states rank 16"),
        ({"r": 12, "lora_alpha": 6, "rank_pattern": {"renamed": 4}}, None, 1.5, None),
        ({"r": 8, "lora_alpha": 8, "rank_pattern": {"gone": 4}, "alpha_pattern": {"gone": 4}}, None, 1, "rank 8"),
        ({"r": 2, "lora_alpha": 1}, 2, 0.5, None),  # A converter has doubled both.
        ({"r": 4, "lora_alpha": 8}, 2, 0.5, "scale 0.5 by its alpha tensor, which was used, but 2 by PEFT's"),
        ({"r": 4, "alpha_pattern": {"img_attn.proj": 2, "proj": 8}}, None, 0.5, "has alpha 2 and 8 in `alpha_pattern`"),
        ({"r": 4, "alpha_pattern": {"proj": 8, "img_attn.proj": 2}}, None, 2, None),  # Saving has kept their order.
        ({"transformer.lora_alpha": 8, "controlnet.lora_alpha": 2}, None, 2, None),
        ({"lora_alpha": 4, "use_dora": True}, None, 1, "has no magnitude"),
        ({"lora_alpha": 4, "layer_replication": [[0, 2]]}, None, 1, "`layer_replication` is not followed"),
        ({"lora_alpha": 4, "layer_replication": None, "use_qalora": False}, None, 1, None),
        ({"lora_alpha": 4, "init_lora_weights": "loftq"}, None, 1, "changed by `loftq`"),
    ],
)
def test_a_configuration_is_followed_or_named_in_a_warning(config, alpha, scale, warning, path, recwarn):
    tensors = PLAIN | ({f"{PROJ}.alpha": torch.tensor(alpha)} if alpha else {})
    file = Lora(Case(tensors=tensors, metadata={"lora_adapter_metadata": json.dumps(config)}).save(path))
    next(file.deltas())
    assert file.layers[0].scale == scale
    assert [warning in str(caught.message) for caught in recwarn] == [True] * bool(warning)


def test_layers_whose_scales_do_not_go_together(path):
    case = Case(tensors=dict(PLAIN), metadata={"alpha": "4"})
    case.pair("txt_in", 8, rank=12)
    assert "one alpha for ranks of 4 to 12" in repr(Lora(case.save(path)))
    case.tensors[f"{PROJ}.alpha"] = torch.tensor(1)
    assert "`txt_in` has no alpha, though other layers do" in repr(Lora(case.save(path)))


def test_an_alpha_that_changes_nothing_and_another_files_configuration_give_no_warning(path, tmp_path):
    own = CASES["raw_peft"].save(tmp_path / "adapter_model.safetensors")
    assert "adapter_config.json, which is missing" in repr(Lora(own))
    (tmp_path / "adapter_config.json").write_text(CONFIG)
    assert repr(Lora(Case(tensors=PLAIN, metadata={"ss_network_alpha": "4"}).save(path))).endswith("with no alpha)>")
    assert "adapter_config.json beside it was not used" in repr(Lora(CASES["raw_peft"].save(path)))


def test_a_file_that_holds_all_its_tensors_is_read_whatever_else_it_holds(path):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}
    header = json.dumps({"__metadata__": {"steps": 5, "note": "a"}, "a.diff_b": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<5f", 9, 1, 2, 9, 9))
    file = Lora(path)
    assert next(file.deltas()).values.tolist() == [1, 2] and file.metadata == {"steps": "5", "note": "a"}


@pytest.mark.parametrize(
    ("name", "config", "scale"),
    [
        ("Adapter_Model", CONFIG, 4),
        ("adapter_model (1)", CONFIG, 1),
        ("style", CONFIG, 1),
        ("adapter_model", '{"error": "Invalid username or password."}', 1),
    ],
)
def test_a_configuration_beside_the_file_is_used_or_mentioned(name, config, scale, tmp_path):
    (tmp_path / "adapter_config.json").write_text(config)
    file = Lora(CASES["raw_peft"].save(tmp_path / f"{name}.safetensors"))
    assert file.layers[0].scale == scale
    assert ("adapter_config.json" in repr(file)) == (scale == 1)


def test_a_configuration_in_utf_16_is_refused_by_name(tmp_path):
    (tmp_path / "adapter_config.json").write_text(CONFIG, encoding="utf-16")
    with pytest.raises(ValueError, match=r"UTF-16.* in adapter_config\.json"):
        Lora(CASES["raw_peft"].save(tmp_path / "adapter_model.safetensors"))


@posix_only
def test_links_to_the_weights_and_to_the_configuration(path, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    path.symlink_to(CASES["raw_peft"].save(run / "adapter_model.safetensors"))
    (run / "adapter_config.json").symlink_to("blob")
    assert "adapter_config.json beside it was not used: it is a dead link" in repr(Lora(path))
    (run / "blob").write_text(CONFIG)
    assert Lora(path).layers[0].scale == 4


def test_a_file_that_is_overwritten_as_it_is_read_is_whole_or_refused(path):
    tensors = {f"layer{n}.diff": torch.ones(256, 256) for n in range(64)}
    content, done = Case(tensors=tensors).save(path).read_bytes(), threading.Event()

    def overwrite():
        while not done.wait(0.005):
            path.write_bytes(content)

    writer = threading.Thread(target=overwrite)
    writer.start()
    try:
        for _ in range(40):
            try:
                assert len(Lora(path).layers) == len(tensors)
            except ValueError as error:
                assert "truncated" in str(error) or "empty" in str(error)
    finally:
        done.set()
        writer.join()


def test_small_factors_of_a_huge_product_are_refused(path):
    shapes = {"x.lokr_w1_a": (32768, 1), "x.lokr_w1_b": (1, 32768), "x.lokr_w2": (1, 1)}
    with pytest.raises(ValueError, match="over the limit"):
        Lora(Case(tensors={key: torch.ones(shape) for key, shape in shapes.items()}).save(path))


@posix_only
def test_inspect_takes_a_name_that_is_not_utf_8(path, tmp_path, capsys):
    renamed = Case(tensors=PLAIN).save(path).rename(tmp_path / os.fsdecode(b"caf\xe9.safetensors"))
    assert main(["inspect", str(renamed)]) == 0 and "rank 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layer", "shape", "metadata", "made_for"),
    [
        ("blocks.39.self_attn.q", (5120, 5120), {"ss_base_model_version": "sd_1.5"}, "Wan 14B"),
        ("layers.29.attention.to_k", (3840, 3840), {}, "Z-Image"),
        ("transformer_blocks.59.attn.to_q", (3072, 3072), {}, "Qwen-Image"),
        ("transformer_blocks.0.attn.to_q", (3072, 3072), {"ss_base_model_version": "qwen_image"}, "Qwen-Image"),
        ("transformer_blocks.49.attn.to_q", (7168, 5376), {}, "MiniMax H3"),
        ("blocks.27.attn.wq", (6144, 6144), {}, "Krea 2"),
        ("transformer_blocks.47.attn1.to_q", (4096, 4096), {}, "LTX-2"),
        ("single_blocks.0.linear1", (27648, 3072), {}, "FLUX.2 klein 4B"),
        ("unheard.of", (8, 8), {"modelspec.architecture": "<b>new</b>"}, "<b>new</b>"),
        ("unheard.of", (8, 8), {}, None),
    ],
)
def test_the_header_alone_names_the_model(layer, shape, metadata, made_for, path):
    tensors = {f"{layer}.lora_A.weight": torch.ones(2, shape[1]), f"{layer}.lora_B.weight": torch.ones(shape[0], 2)}
    unreadable = {key: value * torch.nan for key, value in tensors.items()}
    assert describe(Case(tensors=unreadable, metadata=metadata).save(path)) == (made_for, 2, [])


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"modelspec.trigger_phrase": "ink wash, 墨 ,", "trigger_word": "墨"}, ["ink wash", "墨"]),
        ({"trained_words": '["a, b", "c"]', "ss_tag_frequency": '{"x": {"d": 1}}'}, ["a, b", "c"]),
        ({"ss_tag_frequency": json.dumps({"1_a": {"sky": 1, "tok": 5}, "2_b": dict.fromkeys("wxyz", 1)})}, ["tok"]),
        ({"trigger_words": str(["a, b", "it's", '"it\'s"'])}, ["a, b", "it's", '"it\'s"']),
        ({"trigger_words": "('a',)", "trigger_word": '"\\u58a8"', "trained_words": '["b", null]'}, ["a", "墨", "b"]),
        ({"trigger_words": "\ufeff[a, b]", "trigger_word": "[]", "trained_words": "c\uff0cd\r\ne"}, list("abcde")),
        ({"trigger_words": "(a:1.2), 80's b's", "trigger_word": "[trigger]"}, ["(a:1.2)", "80's b's", "[trigger]"]),
        ({"trigger_words": json.dumps(["a\u00a0b", "c\nd\0"])}, ["a b", "c d"]),
        ({"ss_tag_frequency": "[" * 500, "instance_prompt": "None"}, []),
    ],
)
def test_trigger_words(metadata, words, path):
    assert describe(Case(tensors=PLAIN, metadata=metadata).save(path)).trigger_words == words
