//! Budgets and device names as users type them, and sizes as they are shown.

use serde::Deserialize;

use crate::{Error, Result};

const GIB: f64 = (1u64 << 30) as f64;
const MIB: f64 = (1u64 << 20) as f64;
/// A card that is sold as 16 GB has a little less, which is worth no note.
const ROUNDED_UP: f64 = 1.05;
const MAX_BUDGET_GIB: f64 = 2048.0;
const MAX_TEXT_BYTES: usize = 4096;
const FORMS: &str = "Write it as 16GiB, 16 GB, 16g, 15.5, 15,5, 512MiB or 80%";

/// `bytes` in GiB, with two decimals or as many as three significant digits take.
pub fn gib(bytes: u64) -> String {
    let value = bytes as f64 / GIB;
    format!("{value:.0$} GiB", decimals(value))
}

/// As [`gib`], rounded up, so that the figure works when it is typed back.
fn gib_at_least(bytes: u64) -> String {
    let value = bytes as f64 / GIB;
    let unit = 10f64.powi(decimals(value) as i32);
    format!("{:.1$} GiB", (value * unit).ceil() / unit, decimals(value))
}

/// A budget of `bytes` as it was `typed`, and the `least` that would work in the same unit, rounded up.
pub(super) fn in_typed_unit(typed: Option<&str>, bytes: u64, least: u64) -> (String, String) {
    let Some(typed) = typed else { return (gib(bytes), gib_at_least(least)) };
    let share = typed.split_once('%').and_then(|(number, _)| number.trim().replace(',', ".").parse::<f64>().ok());
    match share {
        Some(share) if bytes > 0 => {
            let enough = (share * least as f64 / bytes as f64).ceil();
            (format!("{typed} ({})", gib(bytes)), format!("{} ({enough}%)", gib_at_least(least)))
        }
        _ if typed.contains(['m', 'M']) => (with_unit(typed), format!("{} MiB", (least as f64 / MIB).ceil())),
        _ => (with_unit(typed), gib_at_least(least)),
    }
}

fn with_unit(typed: &str) -> String {
    if typed.ends_with(|c: char| c.is_ascii_digit()) { format!("{typed} GiB") } else { typed.to_owned() }
}

fn decimals(value: f64) -> usize {
    if value == 0.0 || value >= 0.1 { 2 } else { (2.0 - value.log10().floor()) as usize }
}

/// The bytes that `text` means. A percentage is of `total`, or of the size after `of`, as in `80% of 16GiB`.
///
/// Cards are sold in binary units under the name GB, so `GB` and `GiB` mean the same.
pub fn parse(text: &str, total: Option<u64>) -> Result<u64> {
    let refuse = |problem: &str| Error::Input(format!("the budget {:?} {problem}", text.trim()));
    let plain = text.trim().to_lowercase().replace(',', ".");
    let (number, unit) = plain.split_at(plain.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(plain.len()));
    let value: f64 = number.parse().map_err(|_| refuse(&format!("is not a size. {FORMS}.")))?;
    let unit = unit.trim();
    let bytes = match (unit, unit.strip_prefix('%').map(str::trim)) {
        (_, Some(_)) if value > 100.0 => return Err(refuse("is more than the whole device. Give 100% or less.")),
        (_, Some(rest)) => {
            let total = match rest.strip_prefix("of") {
                Some(size) if !size.contains('%') => parse(size, None)?,
                _ if !rest.is_empty() => return Err(refuse(&format!("is not a size. {FORMS}."))),
                _ => total.ok_or_else(|| refuse("needs the device's size. Write it as \"80% of 16GiB\"."))?,
            };
            value / 100.0 * total as f64
        }
        ("" | "g" | "gb" | "gi" | "gib", _) => value * GIB,
        ("m" | "mb" | "mi" | "mib", _) if matches!(number.split_once('.'), Some((_, rest)) if rest.len() == 3) => {
            return Err(refuse("could have a decimal mark or a thousands separator. Write whole MiB, as in 8192MiB."));
        }
        ("m" | "mb" | "mi" | "mib", _) => value * MIB,
        _ => return Err(refuse(&format!("has an unknown unit. {FORMS}."))),
    };
    if bytes > MAX_BUDGET_GIB * GIB {
        return Err(refuse(&format!("is above {MAX_BUDGET_GIB} GiB. A bare number is in GiB; for MiB, write 512MiB.")));
    }
    Ok(bytes.ceil() as u64)
}

/// A device that exists.
#[derive(Debug, Clone, Deserialize)]
pub struct Present {
    pub name: String,
    pub total: u64,
    /// What a placement could have now.
    pub available: u64,
}

/// What one device gets.
#[derive(Debug, Clone)]
pub struct Budget {
    pub device: String,
    pub bytes: u64,
    /// The size as the user wrote it, unless it is `auto`.
    pub typed: Option<String>,
    /// Says that the size is more than the device has.
    pub note: Option<String>,
}

/// Splits at line ends, and at semicolons and commas, full-width ones too. A plain comma between two digits is a
/// decimal mark.
fn entries(text: &str) -> Result<Vec<&str>> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::Input(format!("the list is longer than {MAX_TEXT_BYTES} bytes")));
    }
    let digit = |at: Option<usize>| at.and_then(|at| text.as_bytes().get(at)).is_some_and(u8::is_ascii_digit);
    let separators = text.match_indices([';', '；', '\r', '\n', ',', '，']);
    let ends = separators.filter(|&(at, mark)| mark != "," || !(digit(at.checked_sub(1)) && digit(Some(at + 1))));
    let mut start = 0;
    let parts =
        ends.chain([(text.len(), "")]).map(|(end, mark)| &text[std::mem::replace(&mut start, end + mark.len())..end]);
    Ok(parts.map(str::trim).filter(|part| !part.is_empty()).collect())
}

fn is_auto(text: &str) -> bool {
    text.is_empty() || text.eq_ignore_ascii_case("auto")
}

/// The position in `names` of what the user calls `typed`. `cuda` is `cuda:0`.
fn find(kind: &str, typed: &str, names: &[&str]) -> Result<usize> {
    let plain: String = typed.to_lowercase().split_whitespace().collect();
    let position = |wanted: &str| names.iter().position(|name| *name == wanted);
    position(&plain).or_else(|| position(&format!("{plain}:0"))).ok_or_else(|| {
        Error::Input(format!("there is no {kind} {:?}. Choose from: {}.", typed.trim(), names.join(", ")))
    })
}

/// Splits at `=`, or else at the first space after the name. In `cuda: 1`, a bare whole number belongs to the name.
fn name_and_size(entry: &str) -> (&str, &str) {
    if let Some(parts) = entry.split_once('=') {
        return parts;
    }
    let (name, rest) = entry.split_once(char::is_whitespace).unwrap_or((entry, ""));
    let rest = rest.trim_start();
    let (index, size) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let index_follows = name.find(':') == Some(name.len() - 1) && index.parse::<u32>().is_ok();
    if index_follows && size.chars().next().is_none_or(|first| first.is_ascii_digit()) {
        return (&entry[..entry.len() - size.len()], size);
    }
    (name, rest)
}

/// Refuses a lone entry whose commas are as likely to part several cards' sizes as to mark decimals.
///
/// No card has 0 or 5 GiB, or a size of three digits, so `7,5`, `16,0` and `0,8` are decimals.
fn check_commas(entry: &str) -> Result<()> {
    let sizes: Vec<&str> = entry.split(',').collect();
    let whole = |size: &str| size.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let could_be_a_card = |size: &str| whole(size).is_some_and(|gib| gib < 100 && gib != 0 && gib != 5);
    let problem = match sizes[..] {
        [first, second] if first.parse().is_ok_and(|gib: u32| gib > 0) && could_be_a_card(second) => {
            format!("could be for one device or for two. Write {first}.{second} or {first}; {second}")
        }
        [_, _, _, ..] => format!("has commas that could mark decimals. Write {}", sizes.join("; ")),
        _ => return Ok(()),
    };
    Err(Error::Input(format!("the budget {entry:?} {problem}.")))
}

/// The devices and budgets that `text` asks for, such as `cuda:0=16GiB; cuda:1=80%`, `16; 12` or `auto`.
///
/// Bare budgets follow the order of `present`. No budget is more than is available.
pub fn resolve(text: &str, present: &[Present]) -> Result<Vec<Budget>> {
    let names: Vec<&str> = present.iter().map(|device| device.name.as_str()).collect();
    let mut entries = entries(text)?;
    if entries.len() < 2 && entries.iter().all(|entry| is_auto(entry)) {
        entries.clone_from(&names);
    }
    if let ([entry], [_, _, ..]) = (&entries[..], present) {
        check_commas(entry)?;
    }
    let mut budgets: Vec<Budget> = Vec::new();
    for (position, entry) in entries.into_iter().enumerate() {
        let (index, size) = if entry.starts_with(char::is_alphabetic) && !is_auto(entry) {
            let (name, size) = name_and_size(entry);
            let index = find("device", name.trim_end_matches(':'), &names).map_err(|no_such_device| {
                if entry.contains([':', '=']) {
                    return no_such_device;
                }
                Error::Input(format!(
                    "the budget {entry:?} is not a size. {FORMS}, as auto, or with its device, as in {}=12GiB.",
                    names.first().unwrap_or(&"cuda:0")
                ))
            })?;
            (index, size.trim())
        } else {
            (position, entry)
        };
        let Present { name, total, available } = present.get(index).ok_or_else(|| {
            Error::Input(format!("the budget {entry:?} has no device. The devices are: {}.", names.join(", ")))
        })?;
        if budgets.iter().any(|budget| budget.device == *name) {
            return Err(Error::Input(format!("{name} has two budgets. Give each device one.")));
        }
        let typed = (!is_auto(size)).then(|| size.to_owned());
        let asked = if typed.is_some() { parse(size, Some(*total))? } else { *available };
        let bytes = asked.min(*available);
        let note = (typed.is_some() && asked as f64 > *total as f64 * ROUNDED_UP).then(|| {
            let (size, total, used) = (with_unit(size), gib(*total), gib(bytes));
            format!(
                "the budget of {size} is more than the {total} that {name} has, so the {used} that are free were used"
            )
        });
        budgets.push(Budget { device: name.clone(), bytes, typed, note });
    }
    Ok(budgets)
}

/// For each of `encoders`, the position in `devices` that `text` gives it, such as `t5xxl=cpu; clip_l=cuda:0`.
///
/// A bare device serves the encoders that are not named, and the first device is the default.
pub fn assign(text: &str, encoders: &[&str], devices: &[&str]) -> Result<Vec<usize>> {
    let mut named = vec![None; encoders.len()];
    let mut rest = None;
    for entry in entries(text)?.into_iter().filter(|entry| !is_auto(entry)) {
        let (slot, device) = match entry.split_once('=') {
            Some((encoder, device)) => (&mut named[find("text encoder", encoder, encoders)?], device),
            None => (&mut rest, entry),
        };
        if slot.replace(find("device", device, devices)?).is_some() {
            return Err(Error::Input(format!("{entry:?} gives an encoder a second device. Give each one device.")));
        }
    }
    Ok(named.into_iter().map(|device| device.or(rest).unwrap_or(0)).collect())
}
