//! Raises a volume's size to a floor and a step, and derives driver parameters from the result.

mod size;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Deserialize;
use sutler_sdk::{Grants, Invalid, Plan, Plugin, Refusal, Request};

use size::{GI, Size};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sizing {
    floor: Option<Size>,
    step: Option<Size>,
    parameters: BTreeMap<String, Derived>,
}

/// A parameter that grows with the size, or changes at given sizes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Derived {
    per_gi: Option<f64>,
    min: Option<u64>,
    max: Option<u64>,
    tiers: Vec<Tier>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Tier {
    from: Size,
    value: String,
}

impl Plugin for Sizing {
    fn check(&self, _: &Grants) -> Result<(), Invalid> {
        if self.floor.is_none() && self.step.is_none() && self.parameters.is_empty() {
            return Err(Invalid::new("", "sets nothing; give `floor`, `step` or `parameters`"));
        }
        if self.step == Some(Size(0)) {
            return Err(Invalid::new("step", "must be above zero"));
        }
        for (key, derived) in &self.parameters {
            derived.check().map_err(|message| Invalid::new(format!("parameters.{key}"), message))?;
        }
        Ok(())
    }

    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let floored = plan.size.max(self.floor.unwrap_or_default().0);
        let size = Size(floored.checked_next_multiple_of(self.step.map_or(1, |step| step.0)).unwrap_or(u64::MAX));
        if size > Size::MAX {
            return Err(Refusal::deny("the request is too large to round up"));
        }
        if let Some(limit) = request.claim.limit.map(Size).filter(|limit| size.0 > plan.size && size > *limit) {
            return Err(Refusal::deny(format!(
                "the volume would be {size}; raise the claim's storage limit of {limit}"
            )));
        }
        plan.size = size.0;
        for (key, derived) in &self.parameters {
            if let Some(value) = derived.value(size) {
                // EBS and NFS fold the case of keys, and would pick one of two spellings at random.
                plan.parameters.retain(|other, _| !other.eq_ignore_ascii_case(key));
                plan.parameters.insert(key.clone(), value);
            }
        }
        Ok(())
    }
}

impl Derived {
    fn check(&self) -> Result<(), &'static str> {
        match self.per_gi {
            per_gi if per_gi.is_some() != self.tiers.is_empty() => Err("needs either `perGi` or `tiers`"),
            Some(rate) if rate <= 0.0 => Err("needs a `perGi` above zero"),
            Some(_) if self.max.is_none() => Err("needs a `max`, since the tenant chooses the size"),
            Some(_) if self.min > self.max => Err("has a `min` above its `max`"),
            None if self.min.or(self.max).is_some() => Err("takes `min` and `max` only with `perGi`"),
            None if !self.tiers.is_sorted_by(|a, b| a.from < b.from) => {
                Err("must list its `tiers` from small to large")
            }
            _ => Ok(()),
        }
    }

    fn value(&self, size: Size) -> Option<String> {
        let Some(rate) = self.per_gi else {
            return self.tiers.iter().rfind(|tier| tier.from <= size).map(|tier| tier.value.clone());
        };
        // Backends sell whole GiB, so a part of one counts as one.
        let amount = (size.0.div_ceil(GI) as f64 * rate).round() as u64;
        Some(amount.max(self.min.unwrap_or(0)).min(self.max.unwrap_or(u64::MAX)).to_string())
    }
}

sutler_sdk::export!(Sizing);
