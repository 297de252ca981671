use serde_json::{Value, json};

use super::*;

fn module(path: &str, kind: &str) -> Value {
    let weight = (kind == "linear")
        .then(|| json!({"storage": ["float", "bfloat16", 1, 1], "comfy_fp8": false, "branch": false}));
    json!({"path": path, "kind": kind, "class": "Class", "hooked": false, "replaced": false, "weight": weight})
}

/// Attention and an MLP, as a family would describe them.
fn block() -> Value {
    let linear = |x, path, role| json!({"operation": "linear", "x": x, "path": path, "role": role, "outputs": 128, "first": 0, "width": 128});
    let operations = [
        json!({"operation": "input", "name": "x", "kind": "tokens", "stream": 0, "width": 128, "updated": false}),
        linear(0, "attn.qkv", "qkv"),
        json!({"operation": "callback", "name": "attention", "arguments": [1], "stream": 0, "width": 128}),
        linear(2, "attn.proj", "attention"),
        linear(3, "mlp.0", "mlp"),
        json!({"operation": "activate", "x": 4, "activation": "gelu_tanh"}),
        linear(5, "mlp.2", "mlp"),
        json!({"operation": "module", "path": "mlp", "x": 3, "result": 6}),
    ];
    let streams = [json!({"name": "x", "parts": []})];
    let program = json!({"streams": streams, "operations": operations, "results": [7], "chunked": false});
    let replaces = [("attn", "Attention"), ("mlp", "nn.Sequential"), ("mlp.1", "gelu_tanh")];
    json!({"program": program, "replaces": replaces, "called": ["mod"]})
}

/// That block on an Ada GPU, with `inputs` over the node's defaults.
fn described(inputs: Value) -> Description {
    let modules = [
        ("", "Block"),
        ("mod", "Modulation"),
        ("mod.lin", "linear"),
        ("attn", "Attention"),
        ("attn.qkv", "linear"),
        ("attn.proj", "linear"),
        ("mlp", "nn.Sequential"),
        ("mlp.0", "linear"),
        ("mlp.1", "gelu_tanh"),
        ("mlp.2", "linear"),
    ]
    .map(|(path, kind)| module(path, kind));
    let mut settings = json!({
        "mode": "default", "fullgraph": false, "graphs": false,
        "compile_transformer_only": false, "skip_dynamic_cudagraphs": true, "allow_flux_inferred_targets": false,
        "engine": "auto", "matmul": "as_loaded",
    });
    settings.as_object_mut().unwrap().extend(inputs.as_object().unwrap().clone());
    serde_json::from_value(json!({
        "modules": modules, "block": block(), "settings": settings,
        "call": {"dtype": "bfloat16", "patches": [], "unknown": [], "global_hooks": false, "torch_modes": false},
        "device": {"name": "cuda:0", "cuda": true, "matmuls": ["fp8", "int8"]},
    }))
    .unwrap()
}

fn at<'a>(description: &'a mut Description, path: &str) -> &'a mut Module {
    description.modules.iter_mut().find(|module| module.path == path).unwrap()
}

/// The leaves of which `holds` is true.
fn leaves_where(description: &Description, holds: impl Fn(&LeafPlan) -> bool) -> Vec<String> {
    let leaves = plan(description).unwrap().leaves;
    leaves.iter().filter(|leaf| holds(leaf)).map(|leaf| leaf.path.clone()).collect()
}

#[test]
fn targets_follow_the_table() {
    let (attention, all) = (&["attn.qkv", "attn.proj"][..], &["attn.qkv", "attn.proj", "mlp.0", "mlp.2"][..]);
    let (none, qkv) = (&[][..], &["attn.qkv"][..]);
    for (inputs, fused, captured) in [
        (json!({}), all, none),
        (json!({"compile_transformer_only": true}), attention, none),
        (json!({"compile_transformer_only": true, "allow_flux_inferred_targets": true}), all, none),
        (json!({"graphs": true}), all, qkv),
        (json!({"graphs": true, "compile_transformer_only": true}), attention, qkv),
        (
            json!({"graphs": true, "compile_transformer_only": true, "allow_flux_inferred_targets": true}),
            attention,
            qkv,
        ),
    ] {
        let description = described(inputs.clone());
        assert_eq!(leaves_where(&description, |leaf| leaf.native), fused, "{inputs}");
        assert_eq!(leaves_where(&description, |leaf| leaf.capture != Capture::Never), captured, "{inputs}");
    }
}

#[test]
fn a_graph_never_holds_a_hooked_leaf() {
    let mut description = described(json!({"graphs": true}));
    at(&mut description, "attn.qkv").hooked = true;
    assert!(plan(&description).unwrap().fallback.is_none());
    assert!(leaves_where(&description, |leaf| leaf.capture != Capture::Never).is_empty());
}

#[test]
fn eight_bit_matmuls_run_only_where_chosen_or_where_comfyui_would() {
    let mut description = described(json!({}));
    assert!(leaves_where(&description, |leaf| leaf.matmul != Matmul::Widened).is_empty());
    at(&mut description, "mlp.0").weight.as_mut().unwrap().comfy_fp8 = true;
    assert_eq!(leaves_where(&description, |leaf| leaf.matmul == Matmul::Fp8), ["mlp.0"]);
    assert_eq!(leaves_where(&described(json!({"matmul": "int8"})), |leaf| leaf.matmul == Matmul::Int8).len(), 4);
}

#[test]
fn a_matmul_that_the_device_lacks_is_an_error_naming_the_others() {
    let mut description = described(json!({"matmul": "fp8"}));
    description.device.matmuls = vec![Matmul::Int8];
    let message = plan(&description).unwrap_err().to_string();
    assert_eq!(message, "matmul: cuda:0 cannot run fp8. Pick as_loaded or int8.");
}

#[test]
fn an_unknown_layout_costs_one_leaf() {
    let mut description = described(json!({}));
    at(&mut description, "attn.proj").weight.as_mut().unwrap().storage = "nvfp4".into();
    assert_eq!(leaves_where(&description, |leaf| !leaf.native), ["attn.proj"]);
}

#[test]
fn a_missing_submodule_sends_the_block_to_comfyui() {
    let mut description = described(json!({}));
    description.modules.retain(|module| module.path != "attn");
    assert_eq!(plan(&description).unwrap().fallback, Some(Reason::Missing.about("attn")));
}

#[test]
fn a_hook_inside_an_mlp_costs_that_mlp_alone() {
    let mut description = described(json!({}));
    at(&mut description, "mlp.1").hooked = true;
    assert_eq!(
        leaves_where(&description, |leaf| leaf.fallback == Some(Reason::HookOn.about("mlp.1"))),
        ["mlp.0", "mlp.2"]
    );
    let plan = plan(&description).unwrap();
    assert!(plan.watched);
    assert_eq!(
        plan.schedule.unwrap().outline(),
        ["plain > leaf > store", "call attention", "plain > leaf > store", "call mlp"]
    );
}
