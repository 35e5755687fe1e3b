//! Names volumes after their claims.
//!
//! An ordinary name is made unique by the host's suffix. A stable name is the same in a rebuilt
//! cluster, so it cannot use the claim's UID and ends in a digest of what identifies the claim instead.

mod template;
#[cfg(test)]
mod tests;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use sutler_sdk::{Claim, Grant, Grants, Invalid, Plan, Plugin, Refusal, Request};

use template::Template;

/// The longest name that CSI allows.
const LONGEST: usize = 128;
/// The dash and 8 characters that the host appends.
const HOST_SUFFIX: usize = 9;
/// Base-32 characters in a stable name's digest: 80 bits, too many for a tenant to search for another's name.
const DIGEST: usize = 16;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Naming {
    template: Template,
    /// The longest final name, suffix included.
    max_length: usize,
    stable: bool,
    /// Tells apart the clusters that share a backend.
    scope: String,
}

impl Default for Naming {
    fn default() -> Self {
        Self { template: Template::default(), max_length: LONGEST, stable: false, scope: String::new() }
    }
}

impl Plugin for Naming {
    fn check(&self, grants: &Grants) -> Result<(), Invalid> {
        let shortest = self.suffix_length() + 1;
        if !(shortest..=LONGEST).contains(&self.max_length) {
            return Err(Invalid::new("maxLength", format!("must be from {shortest} to {LONGEST}")));
        }
        match (self.stable, self.scope.is_empty()) {
            (false, true) => Ok(()),
            (false, false) => Err(Invalid::new("scope", "has no effect without `stable: true`")),
            (true, true) => Err(Invalid::new("stable", "needs a `scope` that no other cluster on this backend uses")),
            (true, false) if self.template.uses_uid() => {
                Err(Invalid::new("template", "cannot use {uid} in a stable name, as a new claim has a new UID"))
            }
            (true, false) => grants.require(Grant::ExactNames, "stable"),
        }
    }

    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let rendered = self.template.render(request)?;
        let whole = rendered.trim_matches('-');
        let needs_no_suffix = self.template.uses_uid() && whole.len() <= self.max_length;
        let room = if needs_no_suffix { self.max_length } else { self.max_length - self.suffix_length() };
        let stem = match whole[..whole.len().min(room)].trim_end_matches('-') {
            "" => "v",
            stem => stem,
        };
        plan.name = if self.stable { format!("{stem}-{}", self.digest(&request.claim)) } else { stem.into() };
        plan.exact_name = self.stable;
        Ok(())
    }
}

impl Naming {
    fn suffix_length(&self) -> usize {
        if self.stable { 1 + DIGEST } else { HOST_SUFFIX }
    }

    /// Existing volumes are found by this, so it must never change.
    fn digest(&self, claim: &Claim) -> String {
        // Neither a namespace nor a claim's name holds a slash, so no two inputs give the same text.
        let hash = Sha256::digest(format!("{}/{}/{}", self.scope, claim.namespace, claim.name));
        let bits = hash[..16].iter().fold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
        (1..=DIGEST)
            .map(|n| char::from(b"abcdefghijklmnopqrstuvwxyz234567"[(bits >> (128 - 5 * n)) as usize & 31]))
            .collect()
    }
}

sutler_sdk::export!(Naming);
