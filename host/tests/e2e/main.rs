//! Sutler against a real control plane, under the RBAC that it ships, beside a scriptable driver.

mod harness;

mod lifecycle;
mod policy;
mod shipping;
