//! The name of a volume. CSI makes CreateVolume idempotent by name, so two claims with one name get one disk:
//! every name is tied to its claim, unless policy holds the grant for exact names.

use sha2::{Digest, Sha256};

use crate::objects::syntax::is_dns_subdomain;

/// The CSI specification's limit for a string field.
pub const MAX_BYTES: usize = 128;
const SUFFIX_CHARACTERS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    /// The stock provisioner's, made from the claim's UID.
    Stock(String),
    /// A plugin's, which the host ties to the claim.
    Chosen(String),
    /// A plugin's, used as it is. The volume may predate the claim.
    Exact(String),
}

impl Name {
    pub fn as_str(&self) -> &str {
        let (Self::Stock(name) | Self::Chosen(name) | Self::Exact(name)) = self;
        name
    }

    /// The name that the driver and the PV get.
    pub fn resolve(&self, claim_uid: &str) -> Result<String, String> {
        let name = match self {
            Self::Chosen(stem) if !(stem.contains(claim_uid) && stem.len() <= MAX_BYTES) => {
                // What the cut drops must be legal too, or the length of a name would decide whether it is.
                if !stem.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.')) {
                    return Err(illegal(stem));
                }
                let stem = stem[..stem.len().min(MAX_BYTES - SUFFIX_CHARACTERS - 1)].trim_end_matches(['-', '.']);
                let digest = data_encoding::BASE32_NOPAD.encode(&Sha256::digest(claim_uid)[..5]);
                format!("{stem}-{}", digest.to_ascii_lowercase())
            }
            Self::Exact(name) if name.len() > MAX_BYTES => {
                return Err(format!("an exact name has at most {MAX_BYTES} bytes, not {}", name.len()));
            }
            name => name.as_str().to_owned(),
        };
        if is_dns_subdomain(&name) { Ok(name) } else { Err(illegal(self.as_str())) }
    }
}

fn illegal(name: &str) -> String {
    let name: String = name.chars().take(MAX_BYTES).collect();
    format!("{name:?} is not a legal volume name: use a-z, 0-9, '-' and '.', and start and end with a letter or digit")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::plan::fixtures::UID;

    #[test]
    fn a_name_is_tied_to_its_claim_unless_exact() {
        let resolve = |name: Name| name.resolve(UID).unwrap();
        assert_eq!(resolve(Name::Chosen("shop-data".into())), "shop-data-hpuul533");
        assert_eq!(resolve(Name::Chosen(format!("shop-{UID}"))), format!("shop-{UID}"));
        assert_eq!(resolve(Name::Exact("shop-data".into())), "shop-data");
        assert_eq!(resolve(Name::Chosen(format!("{}{UID}", "a".repeat(119)))), format!("{}-hpuul533", "a".repeat(119)));
    }

    #[test]
    fn illegal_names_are_refused() {
        for name in ["", "-", "-a", "Upper", "a/b", "a..b", "é", "a b", &format!("{}_", "a".repeat(200))] {
            assert!(Name::Chosen(name.into()).resolve(UID).is_err(), "{name}");
            assert!(Name::Exact(name.into()).resolve(UID).is_err(), "{name}");
        }
        assert!(Name::Exact("a".repeat(129)).resolve(UID).is_err());
    }

    #[test]
    fn one_stem_gives_each_claim_its_own_legal_name() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut seen = HashSet::new();
        for claim in 0..5000 {
            let stem = ["a-", "b.", "cc"][random.usize(..3)].repeat(random.usize(1..130));
            let name = Name::Chosen(stem).resolve(&format!("uid-{claim}")).unwrap();
            assert!(name.len() <= MAX_BYTES && is_dns_subdomain(&name), "{name}");
            assert!(seen.insert(name));
        }
    }
}
