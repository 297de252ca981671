//! The names that any model's attention layers go by, so that fused and separate ones meet without a table.

use super::super::key::flatten;

/// How the names of one stream's layers may end, joined by underscores. Where one ending holds another, it is first.
struct Stream {
    /// Query, key and value.
    parts: [&'static [&'static str]; 3],
    qkv: &'static [&'static str],
    kv: &'static [&'static str],
    output: &'static [&'static str],
}

/// The text's stream in joint attention, and then the main one.
const STREAMS: [Stream; 2] = [
    Stream {
        parts: [&["add_q_proj"], &["add_k_proj"], &["add_v_proj"]],
        qkv: &["to_added_qkv", "add_qkv_proj", "txt_attn_qkv", "txt_qkv", "qkv_y"],
        kv: &["to_added_kv"],
        output: &["to_add_out", "txt_attn_proj", "proj_y"],
    },
    Stream {
        parts: [
            &["to_q", "q_proj", "q_linear", "query", "wq", "qkv_0", "q"],
            &["to_k", "k_proj", "k_linear", "key", "wk", "qkv_1", "k"],
            &["to_v", "v_proj", "v_linear", "value", "wv", "qkv_2", "v"],
        ],
        qkv: &["img_attn_qkv", "img_qkv", "to_qkv", "qkv_proj", "qkv_x", "wqkv", "Wqkv", "qkv"],
        kv: &["to_kv", "kv_proj", "kv_linear", "kv"],
        output: &[
            "img_attn_proj",
            "to_out_0",
            "to_out",
            "out_proj",
            "output_proj",
            "o_proj",
            "proj_x",
            "proj",
            "out",
            "wo",
            "o",
        ],
    },
];

/// What a layer is to an attention whose projections are fused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    /// Query (0), key (1) or value (2).
    Part(usize),
    Qkv,
    Output,
}

/// One way to read a layer's name, with the paths that the layers of its attention may have in a model.
#[derive(Debug)]
pub struct Reading {
    pub projection: Projection,
    pub qkv: Vec<String>,
    pub kv: Vec<String>,
    pub output: Vec<String>,
}

/// Each way in which `path` names a projection of an attention, the likeliest first.
pub fn readings(path: &str) -> Vec<Reading> {
    let (flat, mut found) = (flatten(path), Vec::new());
    for stream in &STREAMS {
        let parts = stream.parts.iter().enumerate().map(|(index, endings)| (Projection::Part(index), *endings));
        for (projection, endings) in parts.chain([(Projection::Qkv, stream.qkv), (Projection::Output, stream.output)]) {
            for start in endings.iter().filter_map(|ending| flat.strip_suffix(ending)).filter(|it| it.ends_with('_')) {
                let paths = |endings: &[&str]| endings.iter().map(|ending| format!("{start}{ending}")).collect();
                let (qkv, kv, output) = (paths(stream.qkv), paths(stream.kv), paths(stream.output));
                found.push(Reading { projection, qkv, kv, output });
            }
        }
    }
    found
}
