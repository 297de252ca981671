"""The stack's rows, with the mouse and the keyboard."""

import random

import pytest

from .browser import HTML_MODEL, HTML_NAME, HTML_WORD, STACK, STYLE, centre, files, graph

CONTROLS = ("lora", "strength", "enabled", "clip_strength", "start", "end", "blocks")


def slots_of(inputs):
    """Each slot that has a file, as the controls that a prompt gives it."""
    numbers = sorted(int(name[5:]) for name, value in inputs.items() if name.startswith("lora_") and value != "None")
    return [{kind: inputs[f"{kind}_{n}"] for kind in CONTROLS if f"{kind}_{n}" in inputs} for n in numbers]


def numbered(slots):
    return {f"{kind}_{number}": value for number, slot in enumerate(slots, 1) for kind, value in slot.items()}


def test_add_search_set_switch_and_remove(editor):
    page = editor.page
    editor.open(graph())
    editor.look_at(STACK)
    editor.row(1).get_by_text("Add LoRA").click()
    page.keyboard.type("_COLOUR sty")
    assert page.get_by_role("option").all_text_contents() == ["water_colourstyles/"]
    page.keyboard.press("Enter")
    editor.row(1).get_by_text("FLUX.2-type · rank 16 · wtrclr, soft edges").wait_for()

    editor.row(2).get_by_text("Add LoRA").click()
    page.get_by_role("option", name="klein_2").click(modifiers=["Shift"])
    page.get_by_role("option", name="klein_3").click()
    editor.row(1).get_by_label("Strength").click()
    page.keyboard.type("0,125\n")
    editor.row(2).get_by_role("switch").click()
    x, y = centre(editor.row(3).get_by_label("Strength"))
    editor.drag((x, y), (x - 41, y))
    editor.row(3).get_by_label("Weaker").click()
    assert editor.rows() == [["water_colour", "0.125", True], ["klein_2", "1.00", False], ["klein_3", "0.75", True]]
    assert slots_of(editor.inputs()) == [
        {"lora": STYLE, "strength": 0.125},
        {"lora": "klein_2.safetensors", "strength": 1, "enabled": False},
        {"lora": "klein_3.safetensors", "strength": 0.75},
    ]

    editor.row(4).get_by_role("switch").click()
    editor.row(1).get_by_label("Remove").click()
    assert editor.rows() == [["klein_2", "1.00", True], ["klein_3", "0.75", True]]


def test_further_controls_open_from_the_row_and_show_in_it(editor):
    editor.open(graph(**files(1), strength_1=0.8))
    editor.look_at(STACK)
    shown = f"nodeOf('{STACK}').widgets.filter((it) => !it.hidden && !it.element).map((it) => [it.name, it.value])"
    assert editor.js(shown) == [["on_mismatch", "error"], ["lora_mode", "auto"]]
    editor.row(1).get_by_label("More controls").click()
    assert editor.js(shown)[1:] == [["clip_strength_1", 0.8], ["start_1", 0], ["end_1", 1], ["blocks_1", ""]]
    if editor.is_vue:
        editor.page.locator(".lg-node-widget", has_text="blocks_1").locator("input").fill("single_blocks=0")
    else:
        editor.set(STACK, blocks_1="single_blocks=0")
    editor.set(STACK, clip_strength_1=0.5, start_1=0.07, strength_1=0.9)
    assert editor.row(1).locator(".ls-chip").all_text_contents() == ["CLIP 0.50", "7–100%", "blocks"]
    slot = {"lora": "klein_1.safetensors", "strength": 0.9}
    assert slots_of(editor.inputs()) == [slot | {"clip_strength": 0.5, "start": 0.07, "blocks": "single_blocks=0"}]
    editor.page.get_by_role("button", name="Reset", exact=True).click()
    assert slots_of(editor.inputs()) == [slot] and editor.row(1).locator(".ls-chip").count() == 0


def test_the_clip_strength_says_when_it_follows_a_wire_and_takes_what_is_typed(editor):
    wire = {"9": {"class_type": "PrimitiveFloat", "inputs": {"value": 0.25}}}
    editor.open(graph(**files(1), strength_1=["9", 0]) | wire)
    editor.look_at(STACK)
    editor.row(1).get_by_label("More controls").click()
    note = editor.page.get_by_text("Follows the strength's wire")
    note.wait_for()
    assert "clip_strength_1" not in editor.inputs()
    if editor.is_vue:
        box = editor.page.locator(".lg-node-widget", has_text="clip_strength_1").locator("input")
        box.fill("0.5")
        box.press("Enter")
    else:
        editor.set(STACK, clip_strength_1=1)  # The number that it shows already.
    note.wait_for(state="detached")
    assert editor.inputs()["clip_strength_1"] == (0.5 if editor.is_vue else 1)


def test_a_wire_lands_on_a_late_slot_and_moves_with_its_row(editor):
    editor.open(graph(**files(10)) | {"9": {"class_type": "PrimitiveFloat", "inputs": {"value": 0.25}}})
    editor.look_at(STACK, left=520)
    editor.js("nodeOf('PrimitiveFloat').pos = [-2400, -1900]")
    editor.settle()
    output = editor.js("app.canvasPosToClientPos(nodeOf('PrimitiveFloat').getOutputPos(0))")

    def socket(name):
        position = f"nodeOf('{STACK}').getInputPos(nodeOf('{STACK}').findInputSlot('{name}'))"
        return editor.js(f"app.canvasPosToClientPos({position})")

    def wired():
        return [name for name, value in editor.inputs().items() if value == ["9", 0]]

    assert abs(socket("strength_9")[1] - centre(editor.row(9))[1]) < 3
    editor.drag(output, socket("strength_9"))
    editor.drag(output, centre(editor.row(10)))
    assert wired() == ["strength_9", "strength_10"]
    editor.drag(centre(editor.row(9).locator(".ls-grip")), centre(editor.row(2)))
    assert wired() == ["strength_2", "strength_10"] and editor.rows()[1] == ["klein_9", "wired", True]
    editor.row(2).get_by_label("Remove").click()
    assert wired() == ["strength_9"]
    editor.open(editor.js("app.graphToPrompt().then((prompt) => JSON.parse(JSON.stringify(prompt.workflow)))"))
    assert wired() == ["strength_9"] and editor.inputs()["lora_9"] == "klein_10.safetensors"


def test_the_parameters_panel_grows_a_slot(editor):
    page = editor.page
    editor.open(graph(**files(7)))
    editor.select(STACK)
    editor.js("document.querySelector('[aria-label=\"Toggle properties panel\"]').click()")
    try:
        for number in (8, 9):
            page.locator(".widget-item").get_by_role("combobox", name=f"lora_{number}").click()
            page.get_by_role("option", name=f"klein_{number}").click()
        page.locator(".widget-item").get_by_role("combobox", name="lora_10").wait_for()
        assert [slot["lora"] for slot in slots_of(editor.inputs())] == list(files(9).values())
    finally:
        editor.setting("Comfy.RightSidePanel.IsOpen", False)


def twenty():
    draw = random.Random(20)
    further = {"enabled": False, "clip_strength": 0.375, "start": 0.25, "end": 0.9, "blocks": "single_blocks=0.5"}
    return [
        {"lora": name, "strength": round(draw.uniform(-0.5, 0.5), 3)}
        | {kind: value for kind, value in further.items() if draw.random() < 0.4}
        for name in files(20).values()
    ]


def test_twenty_slots_survive_everything_and_run_as_shown(editor, server):
    slots, page = twenty(), editor.page
    assert {kind for slot in slots[8:] for kind in slot} == set(CONTROLS)
    decode = {
        "9": {"class_type": "VAELoader", "inputs": {"vae_name": "flux2-vae.safetensors"}},
        "10": {"class_type": "VAEDecode", "inputs": {"samples": ["7", 0], "vae": ["9", 0]}},
        "11": {"class_type": "SaveImage", "inputs": {"images": ["10", 0], "filename_prefix": f"twenty{editor.is_vue}"}},
    }
    editor.open(graph(**numbered(slots)) | decode)

    def check(expected):
        assert slots_of(editor.inputs()) == expected
        shown = [[name + ".safetensors", float(strength), is_on] for name, strength, is_on in editor.rows()]
        assert shown == [[slot["lora"], slot["strength"], slot.get("enabled", True)] for slot in expected]

    editor.look_at(STACK, scale=0.65)
    check(slots)
    editor.drag(centre(editor.row(19).locator(".ls-grip")), centre(editor.row(3)))
    moved = [*slots[:2], slots[18], *slots[2:18], slots[19]]
    check(moved)
    for keys, expected in (("Control+z", slots), ("Control+y", moved)):
        editor.press(keys)
        editor.until(f"widgetOf('{STACK}', 'lora_3').value === '{expected[2]['lora']}'")
        editor.until("!app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState")
        check(expected)

    editor.run()
    editor.until_reported(STACK, "LoRAs loaded")  # A cached node's report is fetched, and may come after the end.
    listed = editor.report(STACK)
    for slot in moved:
        assert (f"{slot['lora']} at {slot['strength']:g}" in listed) == slot.get("enabled", True)
    assert f"{sum(slot.get('enabled', True) for slot in moved)} LoRAs loaded" in listed

    for reopened in (editor.saved(), editor.prompt()):
        editor.open(reopened)
        assert slots_of(editor.inputs()) == moved
    editor.open(graph())
    page.locator("#comfy-file-input").set_input_files(next((server.base / "output").glob(f"twenty{editor.is_vue}*")))
    editor.until("nodeOf('SaveImage')")
    editor.look_at(STACK, scale=0.65)
    check(moved)

    editor.select(STACK)
    editor.js("app.canvas.copyToClipboard(); app.canvas.pasteFromClipboard()")
    editor.select(STACK)
    editor.command("Comfy.Graph.ConvertToSubgraph")
    stacks = {key: slots_of(node["inputs"]) for key, node in editor.prompt().items() if node["class_type"] == STACK}
    assert list(stacks.values()) == [moved, moved] and sum(":" in key for key in stacks) == 1


def test_markup_in_a_name_or_in_metadata_stays_text(editor):
    page = editor.page
    editor.open(graph(on_mismatch="warn"))
    editor.look_at(STACK)
    editor.row(1).get_by_text("Add LoRA").click()
    page.keyboard.type("onerror")
    page.locator(".ls-about").get_by_text(HTML_WORD).wait_for()
    page.get_by_role("option", name=HTML_NAME.removesuffix(".safetensors")).click()
    editor.row(1).get_by_label("More controls").click()
    about = page.locator(".ls-more:visible").inner_text()
    assert HTML_NAME in about and HTML_MODEL in about and HTML_WORD in about
    editor.run()
    warning = page.locator(".ls-warning:visible").inner_text()
    assert HTML_NAME in warning and HTML_MODEL in warning
    assert page.locator(".lorasafe :is(img, b, em, a, script)").count() == 0 and editor.js("window.injected") is None


def test_a_missing_file_is_one_error_on_its_slot(editor):
    editor.open(graph(**files(10) | {"lora_9": "absent.safetensors"}))
    editor.look_at(STACK)
    editor.row(9).get_by_text("not in models/loras").wait_for()
    editor.run()
    (error,) = editor.js("JSON.parse(JSON.stringify(app.lastNodeErrors))")["4"]["errors"]
    assert error["extra_info"]["input_name"] == "lora_9" and editor.page.locator(".ls-problem:visible").count() == 1
    assert editor.report(STACK).startswith("The run stopped: lora_9: absent.safetensors is not in models/loras")
    editor.row(9).get_by_role("switch").click()
    editor.run()
    editor.until_reported(STACK, "9 LoRAs loaded")


@pytest.mark.parametrize("numbers", [(3, 12), (7, 200, 30000)])
def test_an_api_prompt_may_number_its_slots_with_gaps_and_inherits_nothing_from_the_one_before(canvas, numbers):
    slots = twenty()[: len(numbers)]
    inputs = {f"{kind}_{n}": value for n, slot in zip(numbers, slots, strict=True) for kind, value in slot.items()}
    canvas.open(graph(**numbered(twenty())))
    canvas.open(graph(**inputs))
    assert slots_of(canvas.inputs()) == slots
