//! Anima and Cosmos Predict 2, as ComfyUI and diffusers name them.

use super::super::key::Component;
use super::table::Part::Whole;
use super::table::{Blocks, Family, Table, published};

pub static FAMILY: Family = Family {
    name: "Cosmos",
    marks: &["self_attn.output_proj"],
    blocks: &[Blocks { names: &["blocks", "transformer_blocks"], layers: BLOCK }],
    outer: OUTER,
    published: &[published("Anima or Cosmos Predict 2 2B", 2048, &[28])],
    in_metadata: &[("anima", None), ("cosmos", None)],
    // Anima 2.9B has 40 blocks, by its makers' manifest. Anima 3.8B has 52, by its users' comparison of the weights.
    deepened: Some((
        28,
        &[&[2, 5, 8, 11, 14, 17, 21, 24, 27, 30, 33, 36], &[3, 7, 11, 15, 19, 23, 27, 31, 35, 39, 43, 47]],
    )),
    moved: &[("text_conditioner", Component::Denoiser, "llm_adapter")],
    ..Family::PLAIN
};

#[rustfmt::skip]
const BLOCK: Table = &[
    ("self_attn.q_proj", &[("attn1.to_q", Whole)]),
    ("self_attn.k_proj", &[("attn1.to_k", Whole)]),
    ("self_attn.v_proj", &[("attn1.to_v", Whole)]),
    ("self_attn.output_proj", &[("attn1.to_out.0", Whole)]),
    ("self_attn.q_norm", &[("attn1.norm_q", Whole)]),
    ("self_attn.k_norm", &[("attn1.norm_k", Whole)]),
    ("cross_attn.q_proj", &[("attn2.to_q", Whole)]),
    ("cross_attn.k_proj", &[("attn2.to_k", Whole)]),
    ("cross_attn.v_proj", &[("attn2.to_v", Whole)]),
    ("cross_attn.output_proj", &[("attn2.to_out.0", Whole)]),
    ("cross_attn.q_norm", &[("attn2.norm_q", Whole)]),
    ("cross_attn.k_norm", &[("attn2.norm_k", Whole)]),
    ("mlp.layer1", &[("ff.net.0.proj", Whole)]),
    ("mlp.layer2", &[("ff.net.2", Whole)]),
    ("adaln_modulation_self_attn.1", &[("norm1.linear_1", Whole)]),
    ("adaln_modulation_self_attn.2", &[("norm1.linear_2", Whole)]),
    ("adaln_modulation_cross_attn.1", &[("norm2.linear_1", Whole)]),
    ("adaln_modulation_cross_attn.2", &[("norm2.linear_2", Whole)]),
    ("adaln_modulation_mlp.1", &[("norm3.linear_1", Whole)]),
    ("adaln_modulation_mlp.2", &[("norm3.linear_2", Whole)]),
];

#[rustfmt::skip]
const OUTER: Table = &[
    ("x_embedder.proj.1", &[("patch_embed.proj", Whole)]),
    ("t_embedder.1.linear_1", &[("time_embed.t_embedder.linear_1", Whole)]),
    ("t_embedder.1.linear_2", &[("time_embed.t_embedder.linear_2", Whole)]),
    ("t_embedding_norm", &[("time_embed.norm", Whole)]),
    ("final_layer.adaln_modulation.1", &[("norm_out.linear_1", Whole)]),
    ("final_layer.adaln_modulation.2", &[("norm_out.linear_2", Whole)]),
    ("final_layer.linear", &[("proj_out", Whole)]),
];
