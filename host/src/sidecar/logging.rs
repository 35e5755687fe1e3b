//! The log. Only Sutler's own lines are written: a library's could show a request, and so a secret.

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::flags::Flags;

pub fn init(flags: &Flags) {
    let level = match flags.common.verbosity {
        0..4 => Level::INFO,
        4 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines =
        if flags.common.logging_format == "json" { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("sutler", level)).init();
}
