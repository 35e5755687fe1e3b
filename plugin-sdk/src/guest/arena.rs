//! The plugin's allocator: a fixed arena first, then the standard one.
//!
//! The standard allocator starts by growing the memory, which costs the host two system calls in every fresh
//! instance. Most calls never leave the arena, and an instance is too short-lived for reuse within it to matter.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SIZE: usize = 64 << 10;

static mut BYTES: [u8; SIZE] = [0; SIZE];
static USED: AtomicUsize = AtomicUsize::new(0);

struct Arena;

#[global_allocator]
static ARENA: Arena = Arena;

fn base() -> *mut u8 {
    (&raw mut BYTES).cast()
}

// SAFETY: `USED` only grows, so each part of `BYTES` is handed out once, aligned and within bounds. Every other
// block comes from `System` and goes back to it.
unsafe impl GlobalAlloc for Arena {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let start = |used: usize| (base().addr() + used).next_multiple_of(layout.align()) - base().addr();
        let end = |used| start(used).checked_add(layout.size()).filter(|end| *end <= SIZE);
        match USED.fetch_update(Relaxed, Relaxed, end) {
            Ok(used) => base().wrapping_add(start(used)),
            // SAFETY: the caller's promises about `layout` are the ones that `System` asks for.
            Err(_) => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub(base().addr()) >= SIZE {
            // SAFETY: a block outside the arena came from `System`, with this layout.
            unsafe { System.dealloc(block, layout) }
        }
    }
}
