//! Sizes as Kubernetes writes them: `10Gi`, `1.5Ti`, `500M` or a number of bytes.

use std::fmt;

use serde::{Deserialize, Deserializer, de};

pub const GI: u64 = 1 << 30;

const UNITS: [(&str, u64); 11] = [
    ("Pi", 1 << 50),
    ("Ti", 1 << 40),
    ("Gi", GI),
    ("Mi", 1 << 20),
    ("Ki", 1 << 10),
    ("P", 10u64.pow(15)),
    ("T", 10u64.pow(12)),
    ("G", 10u64.pow(9)),
    ("M", 10u64.pow(6)),
    ("k", 10u64.pow(3)),
    ("", 1),
];

/// A number of bytes that CSI's signed field can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Size(pub u64);

impl Size {
    pub const MAX: Self = Self(i64::MAX as u64);

    fn parse(text: &str) -> Option<Self> {
        let (number, unit) = UNITS.iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, *unit)))?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u64 = [whole, fraction].concat().parse().ok()?;
        let bytes = digits.checked_mul(unit)?.div_ceil(10u64.checked_pow(fraction.len().try_into().ok()?)?);
        Some(Self(bytes)).filter(|size| *size <= Self::MAX)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = UNITS.into_iter().filter(|(_, unit)| self.0.is_multiple_of(*unit));
        let (suffix, unit) = whole.max_by_key(|(_, unit)| *unit).unwrap_or(("", 1));
        write!(f, "{}{suffix}", self.0 / unit)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

impl de::Visitor<'_> for Visitor {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size such as 10Gi")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        Size::parse(text).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
        self.visit_str(&bytes.to_string())
    }
}
