//! Keys that object_store cannot name, such as those with `//`. One of them would fail a whole listing.

use std::cell::RefCell;

use object_store::client::{HttpError, HttpRequest, HttpResponse};
use object_store::path::Path;

/// The elements of an object and of its name: on S3 and Google's store, and on Azure.
const ELEMENTS: [[&str; 2]; 2] = [["Contents", "Key"], ["Blob", "Name"]];

tokio::task_local! {
    /// object_store has no way to pass anything from a listing's responses to its caller.
    static ODD_KEYS: RefCell<Vec<String>>;
}

/// Runs a listing, and also returns the keys that were left out of it, from the top of the bucket.
pub(super) async fn with_odd_keys<T>(listing: impl Future<Output = T>) -> (T, Vec<String>) {
    ODD_KEYS.scope(RefCell::default(), async { (listing.await, ODD_KEYS.with(RefCell::take)) }).await
}

pub(super) fn is_listing(request: &HttpRequest) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| ["list-type=2", "comp=list"].contains(&pair)))
}

/// Whether a key stays in a listing. One that ends in a slash only marks a folder, as the consoles make them.
fn is_kept(escaped: &str) -> bool {
    let key = quick_xml::escape::unescape(escaped).unwrap_or(escaped.into());
    if key.ends_with('/') {
        return false;
    }
    let is_nameable = !key.starts_with('/') && Path::parse(&key).is_ok();
    if !is_nameable {
        // Other libraries list outside `with_odd_keys`.
        ODD_KEYS.try_with(|keys| keys.borrow_mut().push(key.into_owned())).ok();
    }
    is_nameable
}

/// Drops the markers of folders and the keys that object_store cannot parse. No file of a lake has such a name.
pub(super) async fn without_odd_keys(response: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let mut listing = String::from_utf8_lossy(&body.bytes().await?).into_owned();
    for [object, name] in ELEMENTS {
        let [start, end, name_start] = [format!("<{object}>"), format!("</{object}>"), format!("<{name}>")];
        let kept = listing.split_inclusive(&end).map(|piece| {
            let Some((before, item)) = piece.split_once(&start) else { return piece };
            let key = item.split_once(&name_start).and_then(|(_, rest)| rest.split('<').next());
            if key.is_some_and(is_kept) { piece } else { before }
        });
        listing = kept.collect();
    }
    Ok(HttpResponse::from_parts(head, listing.into()))
}
