//! Sutler against a real control plane, under the RBAC that it ships, beside a scriptable driver.

pub mod cases;
mod disk;
mod harness;

mod attach;
mod attach_queues;
mod attach_settling;
mod attach_vanishing;
mod bursts;
mod capacity;
mod chaos;
mod commands;
mod crashes;
mod demo;
mod detach_guard;
mod drain;
mod drop_in;
mod in_tree;
mod journal;
mod journal_store;
mod lag;
mod leases;
mod lifecycle;
mod manifests;
mod node_deployment;
mod observability;
mod pacing;
mod policy;
mod resilience;
mod roles;
mod secrecy;
mod shipping;
mod sources;
mod startup;
mod topology;
mod unsettled;
