//! Consistent lists, read a page at a time.

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;

use super::{Resource, Result};
use crate::objects::Version;

const FIRST_PAGE: u32 = 200;

/// Part of a list.
#[derive(Deserialize)]
pub struct Page<T> {
    pub metadata: PageMeta,
    pub items: Vec<T>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    pub resource_version: Version,
    r#continue: String,
    remaining_item_count: usize,
}

/// A page is sized in bytes, since a Node may be as large as thirty claims. But etcd counts all that follows each page,
/// so a long list takes larger ones, or its cost would grow with the square of its length.
fn page_size(item_bytes: usize, total: usize) -> u32 {
    ((2 << 20) / item_bytes.max(1)).max(total / 25).clamp(20, 10_000) as u32
}

impl Resource {
    /// Like [`Self::get`], for a resource on which the stock roles need only `list`.
    pub async fn find<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.clone().named(name).list().await?.pop())
    }

    /// The collection's resource version as of now.
    pub async fn version(&self) -> Result<Version> {
        let mut version = Version(0);
        self.clone().named("-").pages(|page: Page<IgnoredAny>| version = page.metadata.resource_version).await?;
        Ok(version)
    }

    pub async fn list<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(|item| items.push(item)).await?;
        Ok(items)
    }

    /// Visits every object, holding one page at a time.
    pub async fn each<T: DeserializeOwned>(&self, mut visit: impl FnMut(T)) -> Result<()> {
        self.pages(|page| page.items.into_iter().for_each(&mut visit)).await
    }

    /// Visits the pages of one consistent list, which reflects every write that came before it.
    pub async fn pages<T: DeserializeOwned>(&self, mut visit: impl FnMut(Page<T>)) -> Result<()> {
        let (mut parameters, mut total) = (self.selector.clone().limit(FIRST_PAGE), None);
        loop {
            let body = self.fetch("list", self.requests.list(&parameters)).await?;
            let page = serde_json::from_slice(&body).or_else(|_| self.readable_part(&body));
            let mut page = page.map_err(|error| self.failure("list", None, &error))?;
            let next = std::mem::take(&mut page.metadata.r#continue);
            let total = *total.get_or_insert(page.metadata.remaining_item_count);
            parameters.limit = Some(page_size(body.len() / page.items.len().max(1), total));
            drop(body);
            visit(page);
            if next.is_empty() {
                return Ok(());
            }
            parameters.continue_token = Some(next);
        }
    }

    /// Parses a page item by item, so that an odd one fails alone.
    fn readable_part<T: DeserializeOwned>(&self, body: &[u8]) -> serde_json::Result<Page<T>> {
        let Page::<&RawValue> { metadata, items } = serde_json::from_slice(body)?;
        let parse = |item: &RawValue| serde_json::from_str(item.get()).inspect_err(|e| self.pass_over(item, e)).ok();
        Ok(Page { metadata, items: items.into_iter().filter_map(parse).collect() })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_page_is_about_two_mebibytes_unless_the_list_is_long() {
        for (item_bytes, total, size) in
            [(2048, 20_000, 1024), (2048, 200_000, 8000), (32_768, 1000, 64), (1 << 20, 300, 20), (0, 0, 10_000)]
        {
            assert_eq!(super::page_size(item_bytes, total), size, "{item_bytes} {total}");
        }
    }
}
