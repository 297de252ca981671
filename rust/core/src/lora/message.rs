//! Text for users, made from names and values that come out of a file.

use crate::Error;

const EXAMPLES: usize = 3;

/// `text` with everything that a terminal would act on written as an escape.
pub fn printable(text: &str) -> String {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::new(), |mut shown, c| {
        if acts(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
        shown
    })
}

/// The error for a file that cannot be used.
pub fn refusal(name: &str, problem: impl AsRef<str>) -> Error {
    Error::File { path: printable(name), problem: printable(problem.as_ref()) }
}

/// `value` to four figures.
pub fn short(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

pub fn layers(count: usize) -> String {
    format!("{count} layer{}", if count == 1 { "" } else { "s" })
}

/// The first few of `names`.
pub fn examples(names: &[String]) -> String {
    names[..names.len().min(EXAMPLES)].join(", ") + if names.len() > EXAMPLES { ", …" } else { "" }
}
