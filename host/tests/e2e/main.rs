//! Sutler against a real control plane, under the RBAC that it ships, beside a scriptable driver.

mod disk;
mod harness;

mod attach;
mod attach_queues;
mod attach_settling;
mod bursts;
mod chaos;
mod crashes;
mod demo;
mod detach_guard;
mod journal;
mod journal_store;
mod lag;
mod leases;
mod lifecycle;
mod pacing;
mod policy;
mod resilience;
mod roles;
mod secrecy;
mod shipping;
mod startup;
mod unsettled;
