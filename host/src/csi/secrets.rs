//! A secret's values, in a type that cannot be printed or stored.

use data_encoding::{BASE64_NOPAD, HEXLOWER};

use crate::objects::Map;

#[derive(Default)]
pub struct Secrets(Map);

impl Secrets {
    pub fn new(values: Map) -> Self {
        Self(values)
    }

    pub(super) fn expose(&self) -> Map {
        self.0.clone()
    }

    /// Removes the values from a driver's message: whole or line by line, and in the encodings that drivers print.
    pub(super) fn scrub(&self, message: &str) -> String {
        let mut hidden = vec![false; message.len()];
        for form in self.0.values().flat_map(|value| forms(value)).filter(|form| !form.is_empty()) {
            // Marking before replacing keeps a value that overlaps another from surviving in part.
            message.match_indices(&form).for_each(|(at, _)| hidden[at..at + form.len()].fill(true));
        }
        let mut text = String::new();
        for (at, c) in message.char_indices() {
            if !hidden[at] {
                text.push(c);
            } else if at == 0 || !hidden[at - 1] {
                text += "***";
            }
        }
        text
    }
}

fn forms(value: &str) -> Vec<String> {
    let json = serde_json::Value::from(value).to_string();
    let json = &json[1..json.len() - 1];
    let escape = |b: u8| match b {
        _ if b.is_ascii_alphanumeric() || b"-_.~".contains(&b) => char::from(b).into(),
        _ => format!("%{b:02X}"),
    };
    let url: String = value.bytes().map(escape).collect();
    let mut forms = vec![
        value.trim().into(),
        json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026"),
        json.into(),
        url.replace("%20", "+"),
        url,
        BASE64_NOPAD.encode(value.as_bytes()),
        HEXLOWER.encode(value.as_bytes()),
    ];
    // A value may be a whole file, of which the driver quotes a line or a field.
    let pieces = value.split(|c: char| c.is_whitespace() || "\"'=,:".contains(c));
    forms.extend(pieces.filter(|piece| piece.len() >= 8).map(String::from));
    forms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_a_value_survives() {
        let values = [("a", "p<w \"d\n"), ("b", "abc"), ("c", "bcdé"), ("d", "user: x\nkey: 0123456789"), ("e", "")];
        let secrets = Secrets::new(values.into_iter().map(|(key, value)| (key.into(), value.into())).collect());
        for (message, expected) in [
            ("bad p<w \"d!", "bad ***!"),
            (r#"{"a":"p\u003cw \"d\n"}"#, r#"{"a":"***"}"#),
            ("?p=p%3Cw+%22d%0A", "?p=***"),
            ("YWJj or 616263", "*** or ***"),
            ("xabcdéx", "x***x"),
            ("key 0123456789 is wrong", "key *** is wrong"),
            ("nothing here", "nothing here"),
        ] {
            assert_eq!(secrets.scrub(message), expected);
        }
    }
}
