//! Removing odd keys from the XML of a listing before object_store parses it.
//!
//! An *odd key* is one that object_store cannot represent as a path, such as one with `//`. A single odd key would fail
//! the whole listing.

use std::cell::RefCell;

use object_store::client::{HttpError, HttpRequest, HttpResponse};
use object_store::path::Path;

/// The XML elements of an object and of its name: first on S3 and Google Cloud Storage, then on Azure.
const ELEMENTS: [[&str; 2]; 2] = [["Contents", "Key"], ["Blob", "Name"]];

tokio::task_local! {
    /// The odd keys of the running listing. object_store has no way to pass anything from a listing's responses to its
    /// caller.
    static ODD_KEYS: RefCell<Vec<String>>;
}

/// Runs a listing, and also returns the odd keys that were left out of it. They are relative to the bucket.
pub(super) async fn with_odd_keys<T>(listing: impl Future<Output = T>) -> (T, Vec<String>) {
    let collecting = async {
        let listed = listing.await;
        (listed, ODD_KEYS.with(RefCell::take))
    };
    ODD_KEYS.scope(RefCell::default(), collecting).await
}

pub(super) fn is_listing(request: &HttpRequest) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| ["list-type=2", "comp=list"].contains(&pair)))
}

/// Returns whether a key stays in the listing, and records it if it is odd. A key that ends in a slash is dropped
/// without a record, since it only marks a folder that was made in a cloud's console.
fn screen_key(escaped: &str) -> bool {
    let key = quick_xml::escape::unescape(escaped).unwrap_or(escaped.into());
    if key.ends_with('/') {
        return false;
    }
    let is_nameable = !key.starts_with('/') && Path::parse(&key).is_ok();
    if !is_nameable {
        // This fails if another library lists outside `with_odd_keys`, and then nobody wants the key.
        let _ = ODD_KEYS.try_with(|keys| keys.borrow_mut().push(key.into_owned()));
    }
    is_nameable
}

/// Drops the markers of folders and the keys that object_store cannot parse. No file of a lake has such a name.
pub(super) async fn without_odd_keys(response: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let mut listing = String::from_utf8_lossy(&body.bytes().await?).into_owned();
    for [object, name] in ELEMENTS {
        listing = without_odd_elements(&listing, object, name);
    }
    Ok(HttpResponse::from_parts(head, listing.into()))
}

/// `listing` without the `object` elements whose `name` element fails [`screen_key`].
fn without_odd_elements(listing: &str, object: &str, name: &str) -> String {
    let start = format!("<{object}>");
    let end = format!("</{object}>");
    let name_start = format!("<{name}>");

    let mut kept = String::new();
    for piece in listing.split_inclusive(&end) {
        let Some((before, element)) = piece.split_once(&start) else {
            kept.push_str(piece);
            continue;
        };
        let key = element.split_once(&name_start).and_then(|(_, rest)| rest.split('<').next());
        let is_kept = key.is_some_and(screen_key);
        kept.push_str(if is_kept { piece } else { before });
    }
    kept
}
