//! Values that are copied into the sandbox only if a plugin looks at them.
//!
//! Each field has a type of its own, so that a plugin imports only the host functions that it uses. Imports are
//! most of what a fresh instance costs.

use std::cell::OnceCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A `T` that is fetched from the host on first use. Treat it as the `T` itself; `F` only says which field it is.
///
/// ```
/// let mut plan = sutler_sdk::Plan::default();
/// plan.mount_options.push("noatime".into());
/// assert_eq!(*plan.mount_options, ["noatime"]);
/// *plan.mount_options = Vec::new();
/// ```
pub struct Lazy<T, F> {
    value: OnceCell<T>,
    /// Set once the value may differ from the host's.
    store: Option<fn(T)>,
    field: PhantomData<F>,
}

/// How one field is read from the host and, if it is part of the plan, written back.
pub trait Field<T> {
    fn fetch() -> T;

    fn store(_: T) {}
}

// A native test has no host.
#[cfg(not(target_family = "wasm"))]
impl<T: Default, F> Field<T> for F {
    fn fetch() -> T {
        T::default()
    }
}

pub mod field {
    pub enum Namespace {}
    pub enum Class {}
    pub enum Node {}
    pub enum DataSource {}
    pub enum MutableParameters {}
    pub enum RequisiteTopology {}
    pub enum Driver {}
    pub enum Parameters {}
    pub enum FsType {}
    pub enum MountOptions {}
    pub enum PreferredTopology {}
    pub enum Labels {}
    pub enum Annotations {}
    pub enum Secrets {}
}

#[cfg(target_family = "wasm")]
impl<T, F> Lazy<T, F> {
    pub(crate) fn on_host() -> Self {
        Self { value: OnceCell::new(), store: None, field: PhantomData }
    }

    pub(crate) fn write_back(self) {
        if let (Some(store), Some(value)) = (self.store, self.value.into_inner()) {
            store(value);
        }
    }
}

impl<T, F: Field<T>> Deref for Lazy<T, F> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.get_or_init(F::fetch)
    }
}

impl<T, F: Field<T>> DerefMut for Lazy<T, F> {
    fn deref_mut(&mut self) -> &mut T {
        self.store = Some(F::store);
        self.value.get_or_init(F::fetch);
        self.value.get_mut().expect("it was just fetched")
    }
}

impl<T, F: Field<T>> From<T> for Lazy<T, F> {
    fn from(value: T) -> Self {
        Self { value: value.into(), store: Some(F::store), field: PhantomData }
    }
}

impl<T: Default, F: Field<T>> Default for Lazy<T, F> {
    fn default() -> Self {
        T::default().into()
    }
}

impl<T: Clone, F: Field<T>> Clone for Lazy<T, F> {
    fn clone(&self) -> Self {
        T::clone(self).into()
    }
}

impl<T: PartialEq, F: Field<T>> PartialEq for Lazy<T, F> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: fmt::Debug, F: Field<T>> fmt::Debug for Lazy<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: fmt::Display, F: Field<T>> fmt::Display for Lazy<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
