//! The one Wasm engine: its settings, its pool of instances, and the ticks that interrupt a running plugin.
//!
//! It is made on first use, so a sidecar without plugins pays nothing.

use std::{
    num::NonZeroUsize,
    sync::LazyLock,
    thread::{self, Thread},
    time::Duration,
};

use anyhow::{Result, anyhow};
use parking_lot::{Condvar, Mutex};
use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig};

use super::config::MAX_MEMORY;

/// How many decisions are worth running at once. More wait their turn.
pub const CONCURRENCY: usize = 4;
/// One more, so that a reload's checks do not queue behind claims.
const SLOTS: usize = CONCURRENCY + 1;
/// How often a running plugin's CPU time is looked at.
const TICK: Duration = Duration::from_millis(10);
/// Native stack for a plugin's frames. Threads that call plugins need this much to spare; Rust's default is 2 MiB.
pub const STACK_BYTES: usize = 512 << 10;

/// The settings that shape machine code, which the compiler's engine and the running one must share.
pub fn config() -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(STACK_BYTES);
    // Replicas on different processors must reach the same decision.
    config.cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
    // A fault is reported by its cause alone, so these tables would only take memory.
    config.wasm_backtrace_max_frames(None::<NonZeroUsize>).generate_address_map(false).native_unwind_info(false);
    config
}

fn pool() -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    // A memory slot keeps its last module's image mapped, so with spare slots a chain of plugins remaps nothing.
    // Each reserves 4 GiB of address space, and some arm64 kernels offer only 512 GiB.
    pool.total_memories(32).max_memories_per_component(4).max_memory_size(MAX_MEMORY);
    // Language runtimes link dozens of core modules around a large function table.
    pool.total_core_instances(SLOTS as u32 * 256).max_core_instances_per_component(256);
    pool.total_tables(SLOTS as u32 * 8).max_tables_per_component(8).table_elements(100_000);
    // Where the kernel can list dirty pages (Linux 6.7), resetting those by hand beats faulting them in again.
    if PoolingAllocationConfig::is_pagemap_scan_available() {
        pool.pagemap_scan(Enabled::Yes).linear_memory_keep_resident(512 << 10);
    }
    pool.table_keep_resident(64 << 10);
    pool
}

pub struct Shared {
    pub engine: Engine,
    ticker: Thread,
}

static RUNNING: Mutex<usize> = Mutex::new(0);
static FINISHED: Condvar = Condvar::new();

pub fn shared() -> Result<&'static Shared> {
    static SHARED: LazyLock<Result<Shared>> = LazyLock::new(|| {
        let engine = Engine::new(config().allocation_strategy(pool()))?;
        let ticked = engine.clone();
        let ticker = thread::Builder::new().name("policy-ticker".into()).spawn(move || tick(&ticked))?;
        Ok(Shared { engine, ticker: ticker.thread().clone() })
    });
    SHARED.as_ref().map_err(|error| anyhow!("starting the Wasm engine: {error:#}"))
}

fn tick(engine: &Engine) {
    loop {
        if *RUNNING.lock() == 0 {
            thread::park();
        }
        thread::sleep(TICK);
        engine.increment_epoch();
    }
}

/// The right to run one instance. Ticks come for as long as any is held.
pub struct Slot(());

impl Shared {
    pub fn slot(&self) -> Slot {
        let mut running = RUNNING.lock();
        FINISHED.wait_while(&mut running, |running| *running == SLOTS);
        *running += 1;
        drop(running);
        self.ticker.unpark();
        Slot(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *RUNNING.lock() -= 1;
        FINISHED.notify_one();
    }
}
