//! What one call has used, held against its plugin's limits.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use wasmtime::{ResourceLimiter, Result, Trap, UpdateDeadline, ensure};

use super::{Limits, engine::STACK_BYTES};
use crate::objects::quantity::Bytes;

/// What a log line costs beyond its text, so that short lines cannot flood the sidecar's log either.
const LINE_BYTES: usize = 64;

pub struct Meter {
    limits: Limits,
    started: Duration,
    pub memory: usize,
    /// Lines, each ended by a newline.
    log: Vec<u8>,
    log_bytes: usize,
}

/// Time on the processor, so that a busy or throttled machine causes no false fault.
fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn size(bytes: usize) -> Bytes {
    Bytes(bytes as i64)
}

impl Meter {
    pub fn start(limits: Limits) -> Self {
        Self { limits, started: thread_time(), memory: 0, log: Vec::new(), log_bytes: 0 }
    }

    pub fn on_tick(&self) -> Result<UpdateDeadline> {
        let limit = self.limits.time;
        ensure!(thread_time().saturating_sub(self.started) <= limit, "it passed its time limit of {limit:?}");
        Ok(UpdateDeadline::Continue(1))
    }

    pub fn write(&mut self, text: &[u8]) -> Result<()> {
        self.log_bytes += text.len() + LINE_BYTES * text.iter().filter(|byte| **byte == b'\n').count();
        ensure!(self.log_bytes <= self.limits.log, "it passed its log limit of {}", size(self.limits.log));
        self.log.extend(text);
        Ok(())
    }

    pub fn log(&self) -> Vec<String> {
        String::from_utf8_lossy(&self.log).lines().map(|line| line.replace(char::is_control, " ")).collect()
    }

    /// Why a call failed, in the words of the policy reference.
    pub fn cause(&self, error: &wasmtime::Error) -> String {
        match (error.downcast_ref::<Trap>(), error.root_cause().to_string()) {
            (Some(Trap::StackOverflow), _) => format!("it overflowed its stack of {}", size(STACK_BYTES)),
            (Some(_), trap) => format!("it trapped: {}", trap.trim_start_matches("wasm trap: ")),
            // Wasmtime keeps the type of this error private.
            (None, cause) if cause.starts_with("too much data") => {
                format!("it passed its output limit of {}", size(self.limits.output))
            }
            (None, cause) => cause,
        }
    }
}

impl ResourceLimiter for Meter {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        let total = self.memory.saturating_add(desired.saturating_sub(current));
        // Refusing would leave the guest to abort with no word of why.
        ensure!(total <= self.limits.memory, "it passed its memory limit of {}", size(self.limits.memory));
        self.memory = total;
        Ok(true)
    }

    /// The pool bounds tables.
    fn table_growing(&mut self, _: usize, _: usize, _: Option<usize>) -> Result<bool> {
        Ok(true)
    }
}
