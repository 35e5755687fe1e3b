//! Go's spellings of flags and their values, which is how the stock sidecars' manifests are written.

use std::{ffi::OsString, time::Duration};

use clap::{Arg, ArgAction};

/// Rewrites `-name` as `--name` and `-v5` as `--v=5`.
pub fn normalize(argument: OsString) -> OsString {
    let name = argument.to_str().and_then(|text| text.strip_prefix('-'));
    match name.filter(|name| name.starts_with(|c: char| c.is_ascii_alphabetic())) {
        None | Some("h") => argument,
        Some(name) => match name.strip_prefix('v').filter(|level| level.parse::<u32>().is_ok()) {
            Some(level) => format!("--v={level}").into(),
            None => format!("--{name}").into(),
        },
    }
}

/// Lets a switch be written `--name=false`. As in Go, a word after it is not its value.
pub fn switch(argument: Arg) -> Arg {
    if !matches!(argument.get_action(), ArgAction::SetTrue) {
        return argument;
    }
    let is_on = !argument.get_default_values().is_empty();
    let argument = argument.action(ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    argument
        .value_parser(boolean)
        .default_missing_value("true")
        .default_value(if is_on { "true" } else { "false" })
        .hide_default_value(!is_on)
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("use true or false"),
    }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str = "use a time such as 300ms, 1.5h or 2m30s";
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut nanoseconds = 0.;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_number(c)).ok_or(EXPECTED)?);
        let (unit, after) = after.split_at(after.find(is_number).unwrap_or(after.len()));
        let unit = match unit {
            "ns" => 1.,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return Err(EXPECTED),
        };
        nanoseconds += number.parse::<f64>().map_err(|_| EXPECTED)? * unit;
        rest = after;
        if rest.is_empty() {
            let fits = nanoseconds < i64::MAX as f64;
            return fits.then(|| Duration::from_nanos(nanoseconds.round() as u64)).ok_or("that is too long");
        }
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    duration(text).and_then(|time| if time.is_zero() { Err("it must be more than 0") } else { Ok(time) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, millis) in
            [("0", 0), ("300ms", 300), ("1.5h", 5_400_000), ("2m30s", 150_000), ("+.5s", 500), ("2000µs", 2)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "1m5", "s", "1d", "-1s", "1 s", "1..2s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
