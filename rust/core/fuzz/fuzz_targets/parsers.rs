//! Feeds each input to the parsers as a file, as a header, as PEFT's configuration and as a list of keys.
//!
//! The parsers are included by path: they do not need candle, and instrumenting it would take many minutes.

#![no_main]
#![allow(dead_code)]

#[path = "../../src/lora/config.rs"]
mod config;
#[path = "../../src/lora/header.rs"]
mod header;
#[path = "../../src/lora/key.rs"]
mod key;
#[path = "../../src/lora/names/mod.rs"]
mod names;

use config::Config;
use key::{Key, Name};

fn read(file: &[u8]) {
    let Ok(header) = header::Header::read(&mut std::io::Cursor::new(file)) else { return };
    let Ok(contents) = header::contents(&header) else { return };
    let grouped: usize = contents.modules.iter().map(|module| module.keys.len()).sum();
    let apart = contents.unread.len() + contents.repeated.len() + contents.attention.len();
    assert_eq!(grouped + apart, header.tensors.len(), "a key was lost");
}

fn with_length(header: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header].concat()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    read(data);
    read(&with_length(data));
    if let Ok(config) = Config::parse(data) {
        for stem in ["transformer.transformer_blocks.0.attn.to_k", "text_encoder.é.fc1", "proj_out"] {
            let _ = config.settings(&Name::parse(stem));
        }
    }
    let text = String::from_utf8_lossy(data);
    for line in text.lines() {
        let Some(key) = Key::parse(line) else { continue };
        let path = Name::parse(&key.stem).path;
        names::parts_of(&path);
        names::readings(&path);
        for family in names::FAMILIES {
            assert!(family.layer(&path).is_none_or(|layer| family.native_layer(&layer.path()).is_some()));
        }
    }
    let empty = serde_json::json!({"dtype": "F32", "shape": [0, 1], "data_offsets": [0, 0]});
    let tensors: serde_json::Map<_, _> = text.lines().map(|line| (line.to_owned(), empty.clone())).collect();
    read(&with_length(serde_json::Value::Object(tensors).to_string().as_bytes()));
});
