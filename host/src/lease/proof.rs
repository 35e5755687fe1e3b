//! Proof that a Lease's holder is dead, so that a restarted container need not wait out its own Lease.
//!
//! A process locks a file beside the CSI socket for life and adds its token to it. Whoever gets that lock later
//! knows that every process named in the file has exited. Without the lock, nothing is proved.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::PathBuf,
};

/// A crash loop writes tokens that never reach the Lease, so the last holder's may be some way back.
const TOKENS_KEPT: usize = 256;

pub struct Proof {
    path: PathBuf,
    token: String,
    lock: Option<File>,
    dead: Vec<String>,
}

impl Proof {
    pub fn new(path: PathBuf, token: &str) -> Self {
        Self { path, token: token.into(), lock: None, dead: Vec::new() }
    }

    /// Tries for the lock, unless it is already held.
    pub fn try_lock(&mut self) -> io::Result<()> {
        if self.lock.is_none() {
            let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?;
            file.try_lock()?;
            let mut text = String::new();
            (&mut file).take(1 << 16).read_to_string(&mut text)?;
            self.dead = text.lines().take(TOKENS_KEPT).map(String::from).collect();
            let text: String = [&self.token].into_iter().chain(&self.dead).map(|token| format!("{token}\n")).collect();
            file.write_all_at(text.as_bytes(), 0)?;
            self.lock = Some(file);
        }
        Ok(())
    }

    pub fn is_dead(&self, holder: &str) -> bool {
        holder.rsplit_once('_').is_some_and(|(_, token)| self.dead.iter().any(|dead| dead == token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_holder_that_gave_up_the_lock_is_proved_dead() {
        let folder = tempfile::tempdir().unwrap();
        let process = |token| {
            let mut proof = Proof::new(folder.path().join("lock"), token);
            proof.try_lock().ok();
            proof
        };
        let first = process("a");
        let mut second = process("b");
        assert!(!second.is_dead("pod_a"));
        drop(first);
        second.try_lock().unwrap();
        drop(second);
        let third = process("c");
        assert_eq!(
            ["pod_a", "pod_b", "pod_c", "pod_d", "a"].map(|holder| third.is_dead(holder)),
            [true, true, false, false, false]
        );
    }
}
