"""A wire, or a subgraph's control, stays with its file whatever is done to the rows."""

import random

import pytest

from .browser import FLOAT, STACK, centre, files, floats, graph

EXPOSE = """([name, value]) => {
    const stack = nodeOf("LoRAStack_LoRASafe");
    const { graph } = stack;
    const link = graph.inputNode.emptySlot.connect(stack.inputs[stack.findInputSlot(name)], stack);
    const outer = everyNode().find((node) => node.subgraph === graph);
    outer.getWidgetFromSlot(outer.inputs[link.origin_slot]).value = value;
    noteChanges();
}"""
"""What a drag from the subgraph's empty input does, and then a number typed on the subgraph's node."""
WIRE = """([type, name, value]) => {
    const stack = nodeOf("LoRAStack_LoRASafe");
    const source = LiteGraph.createNode(type);
    stack.graph.add(source);
    source.pos = [stack.pos[0] - 2000, stack.pos[1]];
    source.connect(0, stack, stack.findInputSlot(name));
    source.widgets[0].value = value;
    noteChanges();
}"""


def strengths(editor):
    return [(int(slot["lora"][6:-12]), slot["strength"]) for slot in editor.slots()]


def into_subgraph(editor):
    editor.select(STACK)
    editor.command("Comfy.Graph.ConvertToSubgraph")
    editor.go_to(STACK, 0.7)


def test_a_wire_dropped_on_a_row_has_its_socket_there_and_follows_the_file(editor):
    editor.open(graph(**files(10)) | floats(0.2))
    editor.js(f"nodeOf('{FLOAT}').pos = [-2400, -1900]")
    editor.look_at(STACK, scale=0.8, left=520)
    output = editor.js(f"app.canvasPosToClientPos(nodeOf('{FLOAT}').getOutputPos(0))")
    for number in (10, 9):
        editor.drag(output, centre(editor.row(number)))
    assert editor.shown(STACK)[2:] == ["strength_9", "strength_10"]
    row, end = editor.row(9).bounding_box(), editor.page.locator(".ls-more:visible").first.bounding_box()
    assert row["y"] < editor.socket("strength_9")[1] < end["y"] < editor.row(10).bounding_box()["y"]

    def wired():
        return [file for file, strength in strengths(editor) if strength == 0.2]

    editor.move_row(9, 2)
    assert wired() == [9, 10] and editor.rows()[1] == ["klein_9", "wired", True]
    editor.row(1).get_by_label("Remove").click()
    assert wired() == [9, 10] and editor.shown(STACK)[2:] == ["strength_1", "strength_9"]
    editor.row(1).get_by_label("Remove").click()
    editor.open(editor.js("app.graphToPrompt().then((prompt) => JSON.parse(JSON.stringify(prompt.workflow)))"))
    assert strengths(editor) == [*((file, 1) for file in range(2, 9)), (10, 0.2)]


def test_swapped_rows_keep_their_wires_reroutes_and_primitive_nodes(editor):
    editor.open(graph(**files(3), strength_1=["20", 0], strength_2=["21", 0]) | floats(0.2, 0.5))
    editor.look_at(STACK)
    editor.js(WIRE, ["PrimitiveNode", "start_3", 0.125])
    through = f"nodeOf('{STACK}').getInputLink(nodeOf('{STACK}').findInputSlot('strength_%d'))"
    reroute = editor.js(f"app.graph.createReroute([-2200, -1900], {through % 1}).id")
    editor.settle()
    editor.move_row(1, 2)
    assert strengths(editor) == [(2, 0.5), (1, 0.2), (3, 1)] and editor.js(f"{through % 2}.parentId") == reroute
    editor.move_row(3, 1)
    editor.open(editor.saved())
    editor.set("PrimitiveNode", value=0.375)
    assert [slot.get("start") for slot in editor.slots()] == [0.375, None, None]
    assert strengths(editor) == [(3, 1), (2, 0.5), (1, 0.2)]


def test_a_subgraphs_control_and_outer_wire_stay_with_their_files(editor):
    editor.open(graph(**files(4), strength_4=["20", 0]) | floats(0.2))
    editor.look_at(STACK)
    into_subgraph(editor)
    editor.js(EXPOSE, ["strength_2", 0.75])
    editor.js(EXPOSE, ["strength_3", 0.5])
    editor.row(1).get_by_label("Remove").click()
    assert strengths(editor) == [(2, 0.75), (3, 0.5), (4, 0.2)]
    editor.settle()
    editor.move_row(3, 1)
    assert strengths(editor) == [(4, 0.2), (2, 0.75), (3, 0.5)]
    editor.row(2).get_by_label("Remove").click()
    editor.open(editor.saved())
    assert strengths(editor) == [(4, 0.2), (3, 0.5)]
    outer = editor.js("app.rootGraph.nodes.find((node) => node.subgraph).type")
    editor.look_at(outer)
    assert "strength_3" in editor.shown(outer) and editor.js(f"nodeOf('{outer}').findInputSlot('strength_2')") == -1


@pytest.mark.parametrize(
    "fault", ["() => null", "function (slot, node, to) { return connect.call(this, slot, node, 4) }"]
)
def test_a_front_end_that_loses_a_wire_gets_the_node_put_back(editor, fault):
    editor.open(graph(**files(3), strength_2=["20", 0], strength_3=0.5) | floats(0.2))
    editor.look_at(STACK)
    editor.js(f"() => {{ const {{ connect }} = LGraphNode.prototype; nodeOf('{FLOAT}').connect = {fault}; }}")
    editor.move_row(2, 3)
    message = editor.page.get_by_text("so the change was undone").locator("visible=true").last
    message.wait_for()
    editor.until(f"!Object.hasOwn(nodeOf('{FLOAT}') ?? {{ connect: 0 }}, 'connect')")
    editor.until("!app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState")
    assert strengths(editor) == [(1, 1), (2, 0.2), (3, 0.5)]
    message.locator("xpath=ancestor::*[.//button][1]").evaluate("(toast) => (toast.style.display = 'none')")


class Sequence:
    """Random edits, each made in the editor and to a plain list of `(file, strength)`."""

    def __init__(self, editor, seed):
        self.editor, self.draw = editor, random.Random(seed)
        self.rows, self.depth, self.history = [(file, 1) for file in range(1, 8)], 0, []

    def step(self, number):
        """`number` makes each wired strength differ from every other."""
        count = len(self.rows)
        weights = {
            self.add: 3 * (count < 11),
            self.drag: 4 * (count > 1),
            self.remove: 2 * (count > 2),
            self.wire: 3,
            self.expose: 2 * (self.depth > 0),
            self.convert: 0.6 * (self.depth < 2),
            self.undo: 2 * bool(self.history),
        }
        (action,) = self.draw.choices(list(weights), weights.values())
        if action != self.undo:
            self.history = [*self.history[-20:], (list(self.rows), self.depth)]
        action(self.draw.randrange(count), (number + 1) / 1000)
        return action.__name__

    def add(self, _row, _value):
        file = self.draw.randint(1, 10)
        self.editor.row(len(self.rows) + 1).locator(".ls-file").dispatch_event("click")
        self.editor.page.get_by_title(f"klein_{file}.safetensors", exact=True).dispatch_event("click")
        self.rows.append((file, 1))

    def drag(self, row, _value):
        to = self.draw.choice([other for other in range(len(self.rows)) if other != row])
        self.editor.settle()
        self.editor.move_row(row + 1, to + 1)
        self.rows.insert(to, self.rows.pop(row))

    def remove(self, row, _value):
        self.editor.row(row + 1).get_by_label("Remove").dispatch_event("click")
        del self.rows[row]

    def wire(self, row, value):
        self.editor.js(WIRE, [FLOAT, f"strength_{row + 1}", value])
        self.rows[row] = (self.rows[row][0], value)

    def expose(self, row, value):
        self.editor.js(EXPOSE, [f"strength_{row + 1}", value])
        self.rows[row] = (self.rows[row][0], value)

    def convert(self, _row, _value):
        into_subgraph(self.editor)
        self.depth += 1

    def undo(self, _row, _value):
        self.editor.undo()
        self.editor.go_to(STACK, 0.7)
        self.rows, self.depth = self.history.pop()


def test_random_edits_give_the_prompt_that_a_plain_list_predicts(editor, pytestconfig):
    editor.open(graph(**files(7)))
    editor.look_at(STACK, 0.7)
    sequence, done = Sequence(editor, seed=22), []
    for number in range(200 if pytestconfig.getoption("--whole") else 30):
        done.append(sequence.step(number))
        assert strengths(editor) == sequence.rows, done
    assert len(set(done)) == 7
