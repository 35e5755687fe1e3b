//! Names each volume after the team that owns its namespace.

use serde::Deserialize;
use sutler_sdk::{Plan, Plugin, Refusal, Request};

/// The plugin's `settings` in policy.yaml.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TeamNames {
    /// The Namespace label that holds the team's name.
    label: String,
}

impl Plugin for TeamNames {
    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let Some(team) = request.namespace.labels.get(&self.label) else {
            return Err(Refusal::deny(format!("give the namespace a {} label", self.label)));
        };
        // A label may hold what a name cannot. Sutler adds a suffix that makes the name unique.
        let name = format!("{team}-{}", request.claim.name);
        plan.name = name.to_ascii_lowercase().replace(['_', '.'], "-");
        Ok(())
    }
}

sutler_sdk::export!(TeamNames);

#[cfg(test)]
mod tests {
    use sutler_sdk::testing::{self, json};

    #[test]
    fn a_volume_is_named_after_its_team() {
        let plugin: super::TeamNames = testing::load(json!({"label": "team"})).unwrap();
        let mut request = testing::request("shop", "data");
        request.namespace.labels.insert("team".into(), "Web".into());
        assert_eq!(testing::provision(&plugin, &request).unwrap().name, "web-data");
    }
}
