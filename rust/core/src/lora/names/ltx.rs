//! LTX-2 and LTX-Video, as ComfyUI and diffusers name them.

use super::super::key::Component::Text;
use super::table::Part::Whole;
use super::table::{Blocks, Family, Table, published};

pub static FAMILY: Family = Family {
    name: "LTX",
    marks: &["attn1.q_norm"],
    lookalikes: &["y_embedder", "pos_embed"],
    blocks: &[
        Blocks { names: &["transformer_blocks"], layers: BLOCK },
        Blocks {
            names: &[
                "video_embeddings_connector.transformer_1d_blocks",
                "connectors.video_connector.transformer_blocks",
            ],
            layers: BLOCK,
        },
        Blocks {
            names: &[
                "audio_embeddings_connector.transformer_1d_blocks",
                "connectors.audio_connector.transformer_blocks",
            ],
            layers: BLOCK,
        },
    ],
    outer: OUTER,
    published: &[published("LTX-2", 4096, &[48]), published("LTX-Video 2B", 2048, &[28])],
    in_metadata: &[("ltx", None)],
    moved: &[
        ("text_embedding_projection.aggregate_embed", Text(0), "text_embedding_projection"),
        ("text_embedding_projection", Text(0), "text_embedding_projection"),
        ("connectors.text_proj_in", Text(0), "text_embedding_projection"),
        ("connectors.video_text_proj_in", Text(0), "text_embedding_projection.video_aggregate_embed"),
        ("connectors.audio_text_proj_in", Text(0), "text_embedding_projection.audio_aggregate_embed"),
    ],
    // LTX-2.0's. Later versions have other widths, and run them in the denoiser.
    run_by_text_encoder: Some(("embeddings_connector", 3840)),
    ..Family::PLAIN
};

#[rustfmt::skip]
const BLOCK: Table = &[
    ("attn1.to_q", &[]),
    ("attn1.to_k", &[]),
    ("attn1.to_v", &[]),
    ("attn1.to_out.0", &[("attn1.to_out", Whole)]),
    ("attn1.to_gate_logits", &[]),
    ("attn1.q_norm", &[("attn1.norm_q", Whole)]),
    ("attn1.k_norm", &[("attn1.norm_k", Whole)]),
    ("attn2.to_q", &[]),
    ("attn2.to_k", &[]),
    ("attn2.to_v", &[]),
    ("attn2.to_out.0", &[("attn2.to_out", Whole)]),
    ("attn2.to_gate_logits", &[]),
    ("attn2.q_norm", &[("attn2.norm_q", Whole)]),
    ("attn2.k_norm", &[("attn2.norm_k", Whole)]),
    ("audio_attn1.to_q", &[]),
    ("audio_attn1.to_k", &[]),
    ("audio_attn1.to_v", &[]),
    ("audio_attn1.to_out.0", &[("audio_attn1.to_out", Whole)]),
    ("audio_attn1.to_gate_logits", &[]),
    ("audio_attn1.q_norm", &[("audio_attn1.norm_q", Whole)]),
    ("audio_attn1.k_norm", &[("audio_attn1.norm_k", Whole)]),
    ("audio_attn2.to_q", &[]),
    ("audio_attn2.to_k", &[]),
    ("audio_attn2.to_v", &[]),
    ("audio_attn2.to_out.0", &[("audio_attn2.to_out", Whole)]),
    ("audio_attn2.to_gate_logits", &[]),
    ("audio_attn2.q_norm", &[("audio_attn2.norm_q", Whole)]),
    ("audio_attn2.k_norm", &[("audio_attn2.norm_k", Whole)]),
    ("audio_to_video_attn.to_q", &[]),
    ("audio_to_video_attn.to_k", &[]),
    ("audio_to_video_attn.to_v", &[]),
    ("audio_to_video_attn.to_out.0", &[("audio_to_video_attn.to_out", Whole)]),
    ("audio_to_video_attn.to_gate_logits", &[]),
    ("audio_to_video_attn.q_norm", &[("audio_to_video_attn.norm_q", Whole)]),
    ("audio_to_video_attn.k_norm", &[("audio_to_video_attn.norm_k", Whole)]),
    ("video_to_audio_attn.to_q", &[]),
    ("video_to_audio_attn.to_k", &[]),
    ("video_to_audio_attn.to_v", &[]),
    ("video_to_audio_attn.to_out.0", &[("video_to_audio_attn.to_out", Whole)]),
    ("video_to_audio_attn.to_gate_logits", &[]),
    ("video_to_audio_attn.q_norm", &[("video_to_audio_attn.norm_q", Whole)]),
    ("video_to_audio_attn.k_norm", &[("video_to_audio_attn.norm_k", Whole)]),
    ("ff.net.0.proj", &[]),
    ("ff.net.2", &[]),
    ("audio_ff.net.0.proj", &[]),
    ("audio_ff.net.2", &[]),
    ("scale_shift_table", &[]),
    ("audio_scale_shift_table", &[]),
    ("scale_shift_table_a2v_ca_video", &[("video_a2v_cross_attn_scale_shift_table", Whole)]),
    ("scale_shift_table_a2v_ca_audio", &[("audio_a2v_cross_attn_scale_shift_table", Whole)]),
];

#[rustfmt::skip]
const OUTER: Table = &[
    ("patchify_proj", &[("proj_in", Whole)]),
    ("audio_patchify_proj", &[("audio_proj_in", Whole)]),
    ("proj_out", &[]),
    ("audio_proj_out", &[]),
    ("caption_projection.linear_1", &[]),
    ("caption_projection.linear_2", &[]),
    ("audio_caption_projection.linear_1", &[]),
    ("audio_caption_projection.linear_2", &[]),
    ("adaln_single.emb.timestep_embedder.linear_1", &[("time_embed.emb.timestep_embedder.linear_1", Whole)]),
    ("adaln_single.emb.timestep_embedder.linear_2", &[("time_embed.emb.timestep_embedder.linear_2", Whole)]),
    ("adaln_single.linear", &[("time_embed.linear", Whole)]),
    ("audio_adaln_single.emb.timestep_embedder.linear_1", &[
        ("audio_time_embed.emb.timestep_embedder.linear_1", Whole)]),
    ("audio_adaln_single.emb.timestep_embedder.linear_2", &[
        ("audio_time_embed.emb.timestep_embedder.linear_2", Whole)]),
    ("audio_adaln_single.linear", &[("audio_time_embed.linear", Whole)]),
    ("prompt_adaln_single.emb.timestep_embedder.linear_1", &[
        ("prompt_adaln.emb.timestep_embedder.linear_1", Whole)]),
    ("prompt_adaln_single.emb.timestep_embedder.linear_2", &[
        ("prompt_adaln.emb.timestep_embedder.linear_2", Whole)]),
    ("prompt_adaln_single.linear", &[("prompt_adaln.linear", Whole)]),
    ("audio_prompt_adaln_single.emb.timestep_embedder.linear_1", &[
        ("audio_prompt_adaln.emb.timestep_embedder.linear_1", Whole)]),
    ("audio_prompt_adaln_single.emb.timestep_embedder.linear_2", &[
        ("audio_prompt_adaln.emb.timestep_embedder.linear_2", Whole)]),
    ("audio_prompt_adaln_single.linear", &[("audio_prompt_adaln.linear", Whole)]),
    ("av_ca_video_scale_shift_adaln_single.emb.timestep_embedder.linear_1", &[
        ("av_cross_attn_video_scale_shift.emb.timestep_embedder.linear_1", Whole)]),
    ("av_ca_video_scale_shift_adaln_single.emb.timestep_embedder.linear_2", &[
        ("av_cross_attn_video_scale_shift.emb.timestep_embedder.linear_2", Whole)]),
    ("av_ca_video_scale_shift_adaln_single.linear", &[("av_cross_attn_video_scale_shift.linear", Whole)]),
    ("av_ca_audio_scale_shift_adaln_single.emb.timestep_embedder.linear_1", &[
        ("av_cross_attn_audio_scale_shift.emb.timestep_embedder.linear_1", Whole)]),
    ("av_ca_audio_scale_shift_adaln_single.emb.timestep_embedder.linear_2", &[
        ("av_cross_attn_audio_scale_shift.emb.timestep_embedder.linear_2", Whole)]),
    ("av_ca_audio_scale_shift_adaln_single.linear", &[("av_cross_attn_audio_scale_shift.linear", Whole)]),
    ("av_ca_a2v_gate_adaln_single.emb.timestep_embedder.linear_1", &[
        ("av_cross_attn_video_a2v_gate.emb.timestep_embedder.linear_1", Whole)]),
    ("av_ca_a2v_gate_adaln_single.emb.timestep_embedder.linear_2", &[
        ("av_cross_attn_video_a2v_gate.emb.timestep_embedder.linear_2", Whole)]),
    ("av_ca_a2v_gate_adaln_single.linear", &[("av_cross_attn_video_a2v_gate.linear", Whole)]),
    ("av_ca_v2a_gate_adaln_single.emb.timestep_embedder.linear_1", &[
        ("av_cross_attn_audio_v2a_gate.emb.timestep_embedder.linear_1", Whole)]),
    ("av_ca_v2a_gate_adaln_single.emb.timestep_embedder.linear_2", &[
        ("av_cross_attn_audio_v2a_gate.emb.timestep_embedder.linear_2", Whole)]),
    ("av_ca_v2a_gate_adaln_single.linear", &[("av_cross_attn_audio_v2a_gate.linear", Whole)]),
];
