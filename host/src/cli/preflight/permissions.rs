//! Asks the API server what a service account lacks of the roles that Sutler ships, which are the one list of its needs.

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SubjectAccessReview},
    rbac::v1::PolicyRule,
};
use serde::Deserialize;
use serde_json::json;

use crate::cluster::api::Api;

/// The text of one of the chart's RBAC files.
macro_rules! shipped {
    ($name:literal) => {
        include_str!(concat!("../../../rbac/", $name, ".yaml"))
    };
}
pub(super) use shipped;

#[derive(Deserialize)]
struct Role {
    kind: String,
    rules: Vec<PolicyRule>,
}

pub struct Account {
    pub namespace: String,
    pub name: String,
}

impl Account {
    /// Each single permission in a file of roles. Those of a Role are wanted in the account's namespace.
    pub fn wants(&self, roles: &str) -> Result<Vec<ResourceAttributes>> {
        let mut wanted = Vec::new();
        for Role { kind, rules } in serde_saphyr::from_str_multiple::<Role, Vec<_>>(roles)? {
            for rule in &rules {
                for (path, verb) in rule.resources.iter().flatten().flat_map(|r| rule.verbs.iter().map(move |v| (r, v)))
                {
                    let mut path = path.split('/').map(String::from);
                    wanted.push(ResourceAttributes {
                        namespace: (kind == "Role").then(|| self.namespace.clone()),
                        group: rule.api_groups.iter().flatten().next().cloned(),
                        resource: path.next(),
                        subresource: path.next(),
                        name: rule.resource_names.iter().flatten().next().cloned(),
                        verb: Some(verb.clone()),
                        ..ResourceAttributes::default()
                    });
                }
            }
        }
        Ok(wanted)
    }

    /// Those of `wanted` that the account does not have, in words. A review is a question: nothing is stored.
    pub async fn lacks(&self, api: &Api, wanted: &[ResourceAttributes]) -> Result<Vec<String>> {
        let reviews = api.resource("authorization.k8s.io/v1", "subjectaccessreviews", "");
        let Self { namespace, name } = self;
        let ask = async |attributes| {
            let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": {
                "user": format!("system:serviceaccount:{namespace}:{name}"),
                "groups": ["system:authenticated", "system:serviceaccounts", format!("system:serviceaccounts:{namespace}")],
                "resourceAttributes": attributes,
            }});
            let answer: SubjectAccessReview = reviews.create(&review).await?;
            anyhow::Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| describe(attributes)))
        };
        Ok(try_join_all(wanted.iter().map(ask)).await?.into_iter().flatten().collect())
    }
}

fn describe(wanted: &ResourceAttributes) -> String {
    let parts = [
        ("", &wanted.verb),
        (" ", &wanted.resource),
        ("/", &wanted.subresource),
        (".", &wanted.group),
        (" named ", &wanted.name),
        (" in namespace ", &wanted.namespace),
    ];
    let part = |(before, part): (&str, &Option<String>)| {
        part.as_ref().filter(|p| !p.is_empty()).map(|p| format!("{before}{p}"))
    };
    parts.into_iter().filter_map(part).collect()
}
