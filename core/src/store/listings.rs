//! Removing odd keys from the XML of a listing before object_store parses it.
//!
//! An *odd key* is one that object_store cannot represent as a path, such as one with `//`. A single odd key would fail
//! the whole listing.

use std::borrow::Cow;
use std::cell::RefCell;

use object_store::client::{HttpError, HttpRequest, HttpResponse};
use object_store::path::Path;
use quick_xml::Reader;
use quick_xml::events::Event;

/// The XML element of an object: on S3 and Google Cloud Storage, and on Azure.
const OBJECT_ELEMENTS: [&[u8]; 2] = [b"Contents", b"Blob"];
/// The element inside it that holds the object's key.
const KEY_ELEMENTS: [&[u8]; 2] = [b"Key", b"Name"];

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
    let listing = String::from_utf8_lossy(&body.bytes().await?).into_owned();
    // What is no XML goes to object_store as it is, to be reported there.
    let screened = without_odd_objects(&listing).unwrap_or(listing);
    Ok(HttpResponse::from_parts(head, screened.into()))
}

/// `listing` without the objects whose key fails [`screen_key`].
fn without_odd_objects(listing: &str) -> quick_xml::Result<String> {
    let mut reader = Reader::from_str(listing);
    let mut kept = String::with_capacity(listing.len());
    let mut copied_until = 0;
    loop {
        let start = reader.buffer_position() as usize;
        match reader.read_event()? {
            Event::Start(element) if OBJECT_ELEMENTS.contains(&element.name().as_ref()) => {
                reader.read_to_end(element.name())?;
                let end = reader.buffer_position() as usize;
                if !key_of(&listing[start..end])?.is_some_and(|key| screen_key(&key)) {
                    kept.push_str(&listing[copied_until..start]);
                    copied_until = end;
                }
            }
            Event::Eof => return Ok(kept + &listing[copied_until..]),
            _ => {}
        }
    }
}

/// The key in the XML of one object, with its escapes.
fn key_of(object: &str) -> quick_xml::Result<Option<Cow<'_, str>>> {
    let mut reader = Reader::from_str(object);
    loop {
        match reader.read_event()? {
            Event::Start(element) if KEY_ELEMENTS.contains(&element.name().as_ref()) => {
                return reader.read_text(element.name()).map(Some);
            }
            Event::Eof => return Ok(None),
            _ => {}
        }
    }
}
