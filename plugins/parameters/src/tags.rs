//! The two ways in which drivers take tags: a numbered parameter for each, or one list of `key=value`.

use sutler_sdk::Map;

use crate::template::Template;

/// EBS reads one tag from each parameter that starts with this, in exactly this letter case.
pub const NUMBERED: &str = "tagSpecification";

pub fn check(key: &str, template: &Template) -> Result<(), String> {
    if key.is_empty() || key.contains(['=', ',']) || template.as_str().contains(',') {
        return Err("a tag needs a key without `=`, and takes no `,`".into());
    }
    Ok(())
}

/// Sets a tag in place of any other with its key: of two, EBS would keep one at random.
pub fn set(parameters: &mut Map, list: Option<&str>, key: &str, value: &str) {
    let is_same = |tag: &str| tag.split('=').next().is_some_and(|other| other.trim().eq_ignore_ascii_case(key));
    let tag = [key, "=", value].concat();
    if let Some(list) = list {
        let lists = parameters.iter().filter(|(name, _)| name.eq_ignore_ascii_case(list));
        let others = lists.flat_map(|(_, tags)| tags.split(',')).filter(|tag| !tag.is_empty() && !is_same(tag));
        let tags = others.chain([tag.as_str()]).collect::<Vec<_>>().join(",");
        return crate::replace(parameters, list, tags);
    }
    parameters.retain(|name, tag| !(name.starts_with(NUMBERED) && is_same(tag)));
    let free = (1u32..).map(|n| format!("{NUMBERED}_{n}")).find(|name| !parameters.contains_key(name));
    parameters.extend(free.map(|name| (name, tag)));
}
