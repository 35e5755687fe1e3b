//! Kubernetes quantities, as counts of bytes.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};

/// A quantity rounded up to a whole byte and, as in Kubernetes, capped at `i64::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub i64);

const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// From 10^-9 upward, in steps of 10^3.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).map(Self).ok_or_else(|| format!("{text:?} is not a size such as 10Gi"))
    }
}

fn parse(text: &str) -> Option<i64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return None;
    }
    let (shift, exponent) = if let Some(step) = BINARY.iter().position(|s| *s == suffix) {
        (10 * step, 0)
    } else if let Some(step) = DECIMAL.iter().position(|s| *s == suffix) {
        (0, 3 * step as i64 - 9)
    } else {
        (0, i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?))
    };

    // Long multiplication, from the last digit, keeps any number of digits exact.
    let mut digits = Vec::new();
    let mut carry = 0u128;
    let mut input = whole.bytes().chain(fraction.bytes()).rev().peekable();
    while input.peek().is_some() || carry > 0 {
        carry += input.next().map_or(0, |digit| u128::from(digit - b'0') << shift);
        digits.push((carry % 10) as i64);
        carry /= 10;
    }
    let exponent = exponent - fraction.len() as i64;
    let (dropped, kept) = digits.split_at(((-exponent).max(0) as usize).min(digits.len()));
    let value = kept.iter().rev().fold(0i64, |value, digit| value.saturating_mul(10).saturating_add(*digit));
    let value = (0..exponent.clamp(0, 19)).fold(value, |value, _| value.saturating_mul(10));
    Some(value.saturating_add(dropped.iter().any(|digit| *digit > 0).into()))
}

/// The canonical form of a binary quantity, as Go prints it.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            1000 => f.write_str("1k"),
            bytes => {
                let step = bytes.trailing_zeros() as usize / 10;
                write!(f, "{}{}", bytes >> (10 * step), BINARY[step])
            }
        }
    }
}

impl Serialize for Bytes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // YAML lets a quantity without a suffix be a bare number.
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_and_rounded_up() {
        for (text, bytes) in [
            ("1Gi", 1 << 30),
            ("1.5Gi", 3 << 29),
            ("0.1Ki", 103),
            ("1G", 1_000_000_000),
            ("1e3", 1000),
            ("1E3", 1000),
            ("1E", 1_000_000_000_000_000_000),
            ("12e-1", 2),
            ("1288490188800m", 1_288_490_189),
            ("1n", 1),
            ("+.5k", 500),
            ("5.", 5),
            ("0", 0),
            ("0e999999", 0),
            ("1e-999999", 1),
            ("8Ei", i64::MAX),
            ("1e999999", i64::MAX),
            ("1.000000000000000000000000000000000000000000001Ki", 1025),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
        for text in ["", "Gi", "1gi", "1K", "1 Gi", "-1", "1.2.3", "1e", "1e1.5", "."] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn printing_is_canonical_and_exact() {
        for (bytes, text) in [(1 << 30, "1Gi"), (3 << 29, "1536Mi"), (1_000_000_000, "1000000000"), (1000, "1k")] {
            assert_eq!(Bytes(bytes).to_string(), text);
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let bytes = Bytes(random.i64(0..1 << 20) << random.u32(0..43));
            assert_eq!(bytes.to_string().parse(), Ok(bytes));
        }
    }
}
