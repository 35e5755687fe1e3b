//! What the API server accepts as a name, a label key and a label value.

/// Whether `text` starts and ends with a letter or digit and holds only those and `extra` between.
fn is_word(text: &str, extra: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.last().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.iter().all(|b| b.is_ascii_alphanumeric() || extra.contains(b))
}

fn is_lower_word(text: &str) -> bool {
    is_word(text, b"-") && !text.bytes().any(|b| b.is_ascii_uppercase())
}

/// A DNS-1123 label, such as a namespace's name.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_lower_word(text)
}

/// A DNS-1123 subdomain, such as a PV's or a secret's name.
pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_lower_word)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || text.len() <= 63 && is_word(text, b"-_.")
}

/// The key of a label or an annotation.
pub fn is_qualified_name(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

/// The stock sidecars' spelling of a driver's or a host's name inside a Lease name, an identity or a finalizer.
pub fn sanitize(name: &str) -> String {
    let mut name: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    if name.ends_with('-') {
        name.push('X');
    }
    name
}

/// The finalizer that the attacher keeps on attachments and PVs.
pub fn attacher_finalizer(driver: &str) -> String {
    format!("external-attacher/{}", sanitize(driver))
}
