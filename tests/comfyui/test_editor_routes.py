"""What the editor asks the server, over HTTP."""

import json
import urllib.error
import urllib.parse
import urllib.request

import pytest
from editor.browser import STYLE, add_odd_files, files, graph
from lorasafe.comfyui.internals.editor import _signatures


def get(server, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url + path) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def describe(server, name):
    return get(server, f"/api/lorasafe/lora?{urllib.parse.urlencode({'name': name})}")


@pytest.fixture(scope="module")
def loras(server):
    add_odd_files(server.base / "models/loras")
    return server.base / "models/loras"


@pytest.mark.parametrize("name", [STYLE, STYLE.replace("/", "\\")])
def test_a_listed_file_is_described(server, loras, name):
    status, answer = describe(server, name)
    assert (status, answer["rank"], answer["trigger_words"]) == (200, 16, ["wtrclr", "soft edges"])
    assert "FLUX.2" in answer["made_for"]


def test_only_listed_files_are_read(server, loras):
    outside, unlisted = server.base / "models/outside.safetensors", loras / "unlisted.txt"
    for copy in (outside, unlisted):
        copy.write_bytes((loras / STYLE).read_bytes())
    names = ["../outside.safetensors", "..\\outside.safetensors", "styles/../../outside.safetensors", str(outside)]
    for name in [*names, unlisted.name, str(loras / STYLE), "styles", "", "\0"]:
        status, answer = describe(server, name)
        assert status == 404 and list(answer) == ["problem"], name


def test_a_damaged_file_is_named_without_its_folder_and_a_pickle_is_left_shut(server, loras):
    for name in ("damaged.safetensors", "pickle.pt"):
        (loras / name).write_bytes(b"no header")
    problem = describe(server, "damaged.safetensors")[1]["problem"]
    assert problem.startswith("damaged.safetensors") and str(loras) not in problem
    assert describe(server, "pickle.pt") == (200, {})


def test_a_cached_prompt_gets_the_reports_of_its_own_inputs_and_not_the_latest(server):
    one, two = graph(**files(1), strength_1=0.123), graph(**files(2), strength_1=0.123)
    server.run(one)
    server.run(two)
    again = server.run(two)
    assert not again.texts
    for run, count in ((again, "2 LoRAs"), (server.run(one), "1 LoRA")):
        remembered = get(server, f"/api/lorasafe/reports/{run.prompt_id}")[1]
        texts = {(message["node"], message["source"]): message["text"] for message in remembered}
        assert texts.keys() == {("4", "4"), ("4", "7"), ("5", "7")}
        assert f"{count} loaded" in texts["4", "4"] and f"{count} applied" in texts["5", "7"]
    assert get(server, "/api/lorasafe/reports/unknown") == (200, [])


def test_a_sampler_that_runs_many_times_has_one_report_that_counts_them(server):
    prompt = graph(**files(1))
    prompt["6"]["inputs"]["batch_size"] = 3
    prompt["9"] = {"class_type": "RebatchLatents", "inputs": {"latents": ["6", 0], "batch_size": 1}}
    prompt["7"]["inputs"]["latent_image"] = ["9", 0]
    remembered = get(server, f"/api/lorasafe/reports/{server.run(prompt).prompt_id}")[1]
    assert [message["runs"] for message in remembered if message["node"] == "5"] == [3]


def test_a_node_is_told_apart_by_the_far_end_of_a_long_chain_and_a_cycle_ends():
    def signature(first):
        chain = {str(n): {"class_type": "Link", "inputs": {"value": [str(n - 1), 0]}} for n in range(1, 2001)}
        return _signatures(chain | {"0": {"class_type": "Link", "inputs": {"value": first}}})("2000")

    assert signature(1) == signature(1) != signature(2) != signature(["2000", 0])
