//! Values that are copied into the sandbox only if a plugin looks at them.

use std::cell::OnceCell;
use std::fmt;
use std::ops::{Deref, DerefMut};

/// A `T` that is fetched from the host on first use. Treat it as the `T` itself.
///
/// ```
/// let mut plan = sutler_sdk::Plan::default();
/// plan.mount_options.push("noatime".into());
/// assert_eq!(*plan.mount_options, ["noatime"]);
/// *plan.mount_options = Vec::new();
/// ```
pub struct Lazy<T> {
    value: OnceCell<T>,
    /// Dropped once the value may differ from the host's.
    fetch: Option<Box<dyn Fn() -> T>>,
}

#[cfg(target_family = "wasm")]
impl<T> Lazy<T> {
    pub(crate) fn new(fetch: impl Fn() -> T + 'static) -> Self {
        Self { value: OnceCell::new(), fetch: Some(Box::new(fetch)) }
    }

    /// The value, if the plugin may have changed it.
    pub(crate) fn changed(self) -> Option<T> {
        self.value.into_inner().filter(|_| self.fetch.is_none())
    }
}

impl<T> Deref for Lazy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.get_or_init(|| self.fetch.as_ref().expect("a value or a way to fetch it")())
    }
}

impl<T> DerefMut for Lazy<T> {
    fn deref_mut(&mut self) -> &mut T {
        if let Some(fetch) = self.fetch.take() {
            self.value.get_or_init(fetch);
        }
        self.value.get_mut().expect("a value or a way to fetch it")
    }
}

impl<T> From<T> for Lazy<T> {
    fn from(value: T) -> Self {
        Self { value: value.into(), fetch: None }
    }
}

impl<T: Default> Default for Lazy<T> {
    fn default() -> Self {
        T::default().into()
    }
}

impl<T: Clone> Clone for Lazy<T> {
    fn clone(&self) -> Self {
        T::clone(self).into()
    }
}

impl<T: PartialEq> PartialEq for Lazy<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: fmt::Debug> fmt::Debug for Lazy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: fmt::Display> fmt::Display for Lazy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
