//! Why ComfyUI's own code runs a block or a layer. `python/lorasafe/fallbacks.py` puts each reason into words.

use serde::{Deserialize, Serialize};

/// A reason, and the name or phrase that its text takes, if any.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fallback(pub Reason, pub String);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    ActivationDtype,
    TorchMode,
    GlobalHook,
    Hook,
    HookOn,
    ReplacedForward,
    Replaced,
    ReplacedBy,
    UnknownSubmodule,
    Missing,
    Format,
    Slower,
    /// One that Python found, and that a plan only passes on.
    #[serde(untagged)]
    Found(String),
}

impl Reason {
    pub fn alone(self) -> Fallback {
        self.about("")
    }

    pub fn about(self, detail: &str) -> Fallback {
        Fallback(self, detail.into())
    }
}
